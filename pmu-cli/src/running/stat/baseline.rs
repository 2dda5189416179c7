//! Reading an earlier `--json` report, as people save it.
//!
//! The report shares standard error with the program, and may have been through `jq` or an editor.
//! So its objects are looked for anywhere in the text, and all else is passed over.

use crate::files;
use crate::messages::{name_of, printable};
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Deserializer, Value};
use std::collections::HashMap;
use std::path::Path;

pub(super) struct Baseline {
    pub(super) name: String,
    /// At least one, and no event twice.
    pub(super) entries: Vec<Entry>,
}

pub(super) struct Entry {
    pub(super) event: String,
    pub(super) count: Option<u64>,
    pub(super) cpu: String,
    pub(super) engine: String,
    line: usize,
}

impl Baseline {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let name = name_of(path);
        let entries = files::read_text(path).and_then(|text| parse(&text));
        Ok(Self { entries: entries.with_context(|| format!("baseline {name}"))?, name })
    }

    pub(super) fn find(&self, event: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.event.eq_ignore_ascii_case(event))
    }

    pub(super) fn place(&self, entry: &Entry) -> String {
        format!("baseline {}: line {}", self.name, entry.line)
    }
}

fn parse(text: &str) -> Result<Vec<Entry>> {
    let (mut entries, mut seen) = (Vec::new(), HashMap::new());
    let (mut line, mut previous) = (1, 0);
    for (start, _) in text.match_indices('{') {
        line += text[previous..start].matches('\n').count();
        previous = start;
        let found = entry_at(&text[start..], line).with_context(|| format!("line {line}"))?;
        let Some(entry) = found else { continue };
        let facts = (entry.count, entry.cpu.clone(), entry.engine.clone());
        match seen.insert(entry.event.to_ascii_lowercase(), (facts.clone(), line)) {
            None => entries.push(entry),
            Some((earlier, earlier_line)) => ensure!(
                earlier == facts,
                "lines {earlier_line} and {line} disagree about {}; keep the report of one run",
                entry.event
            ),
        }
    }
    ensure!(!entries.is_empty(), "it has no counts; make it with `pmu stat --json -o FILE`");
    Ok(entries)
}

/// The entry that `text` starts with, unless its brace belongs to something else.
fn entry_at(text: &str, line: usize) -> Result<Option<Entry>> {
    let Some(Ok(object)) = Deserializer::from_str(text).into_iter::<Value>().next() else {
        // To pass over a damaged entry would leave its event unguarded.
        let body = text[1..].split(['{', '}']).next().unwrap_or_default();
        let is_cut = body.len() + 1 == text.len() && "\"counter-value\"".starts_with(body.trim());
        ensure!(
            !is_cut && !body.contains("counter-value"),
            "the entry is cut short, or is not valid JSON; `pmu stat --json -o FILE` keeps the \
             program's own output out of it"
        );
        return Ok(None);
    };
    let has = |key| object.get(key).is_some();
    if !(has("counter-value") || has("event") && has("count") && has("engine")) {
        return Ok(None);
    }
    let text_of = |key: &str| {
        let text = object[key].as_str().map(str::trim).filter(|text| !text.is_empty());
        text.map(printable).with_context(|| {
            format!("the entry has no `{key}`, so it is not from `pmu stat --json`")
        })
    };
    let (event, cpu, engine) = (text_of("event")?, text_of("cpu")?, text_of("engine")?);
    let [count, value] = ["count", "counter-value"].map(|key| {
        let count = object.get(key).map(count_of).transpose();
        count.with_context(|| format!("`{key}` of {event}"))
    });
    let count = match (count?, value?) {
        (Some(count), Some(value)) if count != value => {
            bail!("`count` and `counter-value` of {event} differ; change both, or remove one")
        }
        (count, value) => count.or(value).flatten(),
    };
    Ok(Some(Entry { event, count, cpu, engine, line }))
}

/// `None` stands for an event that had no count.
fn count_of(value: &Value) -> Result<Option<u64>> {
    let count = match value {
        Value::Null => return Ok(None),
        Value::String(text) if text.starts_with("<not ") => return Ok(None),
        Value::String(text) => {
            let (whole, fraction) = text.trim().split_once('.').unwrap_or((text.trim(), ""));
            whole.parse().ok().filter(|_| fraction.bytes().all(|digit| digit == b'0'))
        }
        // Some tools write every number as a float.
        _ => value.as_u64().or_else(|| {
            let is_count =
                |float: &f64| (0.0..u64::MAX as f64).contains(float) && float.fract() == 0.0;
            value.as_f64().filter(is_count).map(|float| float as u64)
        }),
    };
    count.map(Some).with_context(|| format!("{:.40} is not a count", printable(&value.to_string())))
}
