//! One of Intel's files of core events.

use crate::{Error, text};
use pmu_core::{CounterSet, Encoding};
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The fields of perf's `config`: Intel's name, the lowest bit, and the largest value.
const FIELDS: [(&str, u32, u64); 8] = [
    ("EventCode", 0, 0xFF),
    ("UMask", 8, 0xFF),
    ("EdgeDetect", 18, 1),
    ("AnyThread", 21, 1),
    ("Invert", 23, 1),
    ("CounterMask", 24, 0xFF),
    ("Equal", 36, 1),
    ("UMaskExt", 40, 0xFF),
];
const HEXADECIMAL: [&str; 5] = ["EventCode", "UMask", "UMaskExt", "MSRIndex", "MSRValue"];
/// Lists of counters number the fixed ones from here.
const FIRST_FIXED: u64 = 32;

pub(crate) struct EventFile {
    pub(crate) path: PathBuf,
    /// By name in capitals.
    pub(crate) events: BTreeMap<String, Definition>,
}

pub(crate) struct Definition {
    pub(crate) name: String,
    pub(crate) encoding: Encoding,
    pub(crate) description: String,
    pub(crate) deprecated: bool,
}

impl EventFile {
    pub(crate) fn read(path: PathBuf) -> Result<Self, Error> {
        let json: Value = serde_json::from_str(&text::read(&path)?)
            .map_err(|error| Error::file(&path, format!("it is not valid JSON: {error}")))?;
        // Older releases have the array alone.
        let list = json.as_object().map_or(Some(&json), |object| member(object, "Events"));
        let Some(list) = list.and_then(Value::as_array).filter(|list| !list.is_empty()) else {
            return Err(Error::file(&path, "it has no events, as an array or under `Events`"));
        };
        let mut events = BTreeMap::<_, Definition>::new();
        for (number, item) in (1..).zip(list) {
            let not_an_object = || Error::file(&path, format!("event {number} is not an object"));
            let fields = item.as_object().ok_or_else(not_an_object)?;
            let record = Record { path: &path, number, fields };
            let definition = record.definition()?;
            let encoding = definition.encoding;
            let first = events.entry(definition.name.to_ascii_uppercase()).or_insert(definition);
            if first.encoding != encoding {
                return Err(record.error("EventName", "comes twice, with different encodings"));
            }
        }
        Ok(Self { path, events })
    }
}

/// A member, however a tool has respelled its key: `UMask`, `umask` or `u_mask`.
fn member<'a>(object: &'a Map<String, Value>, key: &str) -> Option<&'a Value> {
    fn letters(key: &str) -> impl Iterator<Item = u8> {
        key.bytes().filter(u8::is_ascii_alphanumeric).map(|byte| byte.to_ascii_lowercase())
    }
    let respelled = || object.iter().find(|(other, _)| letters(other).eq(letters(key)));
    object.get(key).or_else(|| respelled().map(|(_, value)| value))
}

/// One event, as the file has it.
struct Record<'a> {
    path: &'a Path,
    number: usize,
    fields: &'a Map<String, Value>,
}

impl Record<'_> {
    fn definition(&self) -> Result<Definition, Error> {
        let name = self.text("EventName").ok_or_else(|| self.error("EventName", "is missing"))?;
        if !is_a_name(name) {
            return Err(self.error("EventName", format!("{name:?} is not one word of ASCII")));
        }
        let description = self.text("BriefDescription").or(self.text("PublicDescription"));
        // It goes to terminals, on one line.
        let words = description.unwrap_or("").split(|c: char| c.is_whitespace() || c.is_control());
        Ok(Definition {
            name: name.into(),
            encoding: self.encoding(name)?,
            description: words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" "),
            deprecated: self.single("Deprecated", 1)? == 1,
        })
    }

    fn encoding(&self, name: &str) -> Result<Encoding, Error> {
        let (mut config, mut has_several_codes) = (0, false);
        for (field, shift, most) in FIELDS {
            let value = match field {
                // An off-core event has a code for each register. The driver chooses among them.
                "EventCode" | "UMask" => {
                    let values = self.list(field, most)?;
                    has_several_codes |= values.len() > 1;
                    *values.first().ok_or_else(|| self.error(field, "is missing"))?
                }
                _ => self.single(field, most)?,
            };
            config |= value << shift;
        }
        let mut counters = self.counters()?;
        if counters.general() == 0 && counters.fixed() != 0 {
            let number = self.fixed_counter(config, counters)?;
            config = config & !0xFFFF | fixed_code(number, name);
            counters = CounterSet::new(0, 1 << number);
        }
        let only_msr = match self.list("MSRIndex", u32::MAX.into())?[..] {
            [only] if has_several_codes => only as u32,
            _ => 0,
        };
        let config1 = self.single("MSRValue", u64::MAX)?;
        Ok(Encoding::new(config).config1(config1).counters(counters).only_msr(only_msr))
    }

    /// The counters as the file numbers them. Those that SMT takes away are among them.
    fn counters(&self) -> Result<CounterSet, Error> {
        let has_own_list = self.get("CounterHTOff").is_some();
        let field = if has_own_list { "CounterHTOff" } else { "Counter" };
        let fixed = self.text(field).and_then(|text| {
            text::folded(text).strip_prefix("fixedcounter")?.parse::<u8>().ok().map(u64::from)
        });
        let numbers = match fixed {
            Some(number) => vec![FIRST_FIXED + number],
            None => self.list(field, 0xFF)?,
        };
        numbers.into_iter().try_fold(CounterSet::EMPTY, |set, number| match number {
            0..16 => Ok(set | CounterSet::new(1 << number, 0)),
            FIRST_FIXED..48 => Ok(set | CounterSet::new(0, 1 << (number - FIRST_FIXED))),
            _ => Err(self.error(field, "names a counter past the 16 of each kind")),
        })
    }

    /// The hardware's number for a fixed event's counter. Some files count from 1, and one names a
    /// wrong counter, so the placeholder code is believed first. Files with no such code, which
    /// are those of Nehalem, Westmere and Bonnell, all count from 1.
    fn fixed_counter(&self, config: u64, stated: CounterSet) -> Result<u32, Error> {
        let from_one = match (config as u16).to_le_bytes() {
            [0, umask @ 1..=0xFF] => umask.into(),
            [0 | 0xA, 0] => stated.fixed().trailing_zeros(),
            _ => stated.fixed().trailing_zeros() + 1,
        };
        let number = from_one.checked_sub(1).filter(|&number| number < 16);
        number.ok_or_else(|| self.error("UMask", "does not tell which fixed counter is meant"))
    }

    fn get(&self, field: &str) -> Option<&Value> {
        let is_empty = |value: &Value| value.is_null() || value.as_str().map(str::trim) == Some("");
        member(self.fields, field).filter(|value| !is_empty(value))
    }

    fn text(&self, field: &str) -> Option<&str> {
        self.get(field)?.as_str().map(str::trim)
    }

    /// The number in a field, or 0 if the file lacks the field.
    fn single(&self, field: &'static str, most: u64) -> Result<u64, Error> {
        match self.list(field, most)?[..] {
            [] => Ok(0),
            [value] => Ok(value),
            _ => Err(self.error(field, "has several values, and takes one")),
        }
    }

    fn list(&self, field: &'static str, most: u64) -> Result<Vec<u64>, Error> {
        let Some(value) = self.get(field) else { return Ok(Vec::new()) };
        let is_hexadecimal = HEXADECIMAL.contains(&field);
        let parse = if is_hexadecimal { text::hexadecimal } else { text::number };
        let numbers = match value {
            Value::String(list) => list.split(',').map(|item| parse(item.trim())).collect(),
            Value::Bool(flag) if most == 1 => Some(vec![u64::from(*flag)]),
            other => other.as_u64().map(|number| vec![number]),
        };
        numbers.filter(|numbers| numbers.iter().all(|&number| number <= most)).ok_or_else(|| {
            let range =
                if is_hexadecimal { format!("0x0 to {most:#x}") } else { format!("0 to {most}") };
            self.error(field, format!("is {value}, and not a number from {range}"))
        })
    }

    fn error(&self, field: &'static str, problem: impl Into<String>) -> Error {
        let name = self.text("EventName").filter(|name| is_a_name(name));
        let event = name.map_or_else(|| self.number.to_string(), String::from);
        Error::Field { path: self.path.into(), event, field, problem: problem.into() }
    }
}

fn is_a_name(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_graphic())
}

/// perf's code for the event of a fixed counter. Instructions and cycles go by the code that a
/// general-purpose counter takes, and the others by "event 0, unit mask `number` + 1".
fn fixed_code(number: u32, name: &str) -> u64 {
    match number {
        0 if !name.to_ascii_uppercase().ends_with(".PREC_DIST") => 0xC0,
        1 => 0x3C,
        _ => u64::from(number + 1) << 8,
    }
}
