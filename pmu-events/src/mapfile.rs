//! `mapfile.csv`, which says what file describes each processor.

use crate::processor::parse_key;
use crate::{Error, text};
use pmu_core::Signature;
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

const COLUMNS: [&str; 5] =
    ["Family-model", "Filename", "EventType", "Core Type", "Native Model ID"];

/// All the files of a model are read and searched. Intel has up to three.
const MOST_ROWS_OF_A_MODEL: usize = 32;

pub(crate) struct Mapfile {
    pub(crate) path: PathBuf,
    directory: PathBuf,
    /// The rows for the events of cores.
    pub(crate) rows: Vec<Row>,
}

pub(crate) struct Row {
    pub(crate) signature: Signature,
    filename: String,
}

impl Mapfile {
    pub(crate) fn read(directory: &Path) -> Result<Self, Error> {
        let path = directory.join("mapfile.csv");
        if !directory.is_dir() || !path.try_exists().map_err(Error::io(&path))? {
            return Err(Error::NoMapfile { directory: directory.into() });
        }
        let rows = parse(&text::read(&path)?).map_err(|problem| Error::file(&path, problem))?;
        Ok(Self { path, directory: directory.into(), rows })
    }

    /// The path of a row's file, which must lie in the directory even after following links.
    pub(crate) fn locate(&self, row: &Row) -> Result<PathBuf, Error> {
        let outside =
            || Error::file(&self.path, format!("{:?} leads out of the directory", row.filename));
        let relative = PathBuf::from(row.filename.replace('\\', "/").trim_start_matches('/'));
        if !relative.components().all(|c| matches!(c, Component::Normal(_) | Component::CurDir)) {
            return Err(outside());
        }
        let path = self.directory.join(relative);
        let real = |path: &Path| path.canonicalize().map_err(Error::io(path));
        if real(&path)?.starts_with(real(&self.directory)?) { Ok(path) } else { Err(outside()) }
    }
}

fn parse(text: &str) -> Result<Vec<Row>, String> {
    // Spreadsheets choose the separator by locale, and may put a title above the header.
    for delimiter in *b",;\t" {
        let mut reader = csv::ReaderBuilder::new();
        reader.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
        let mut records = reader.from_reader(text.as_bytes()).into_records().flatten();
        let header = records.find_map(|record| {
            let position = |name| record.iter().position(|c| text::folded(c) == text::folded(name));
            // Releases from before hybrid parts have only the first three.
            Some(COLUMNS.map(position)).filter(|found| found[..3].iter().all(Option::is_some))
        });
        let Some(columns) = header else { continue };
        let rows = records.filter_map(|record| {
            let cells = columns.map(|column| column.and_then(|c| record.get(c)).unwrap_or(""));
            let line = || record.position().map_or(0, |position| line_at(text, position.byte()));
            parse_row(cells).map_err(|problem| format!("line {}: {problem}", line())).transpose()
        });
        let rows = rows.collect::<Result<Vec<_>, _>>()?;
        return match rows.is_empty() {
            true => Err("no row has the EventType `core` or `hybridcore`".into()),
            false => check_size(&rows).map(|()| rows),
        };
    }
    Err("it has no header with the columns Family-model, Filename and EventType".into())
}

fn check_size(rows: &[Row]) -> Result<(), String> {
    let mut counts = HashMap::<_, usize>::new();
    for Row { signature: Signature { family, model, .. }, .. } in rows {
        let count = counts.entry((family, model)).or_default();
        *count += 1;
        if *count > MOST_ROWS_OF_A_MODEL {
            return Err(format!(
                "GenuineIntel-{family}-{model:X} is past the limit of {MOST_ROWS_OF_A_MODEL} rows"
            ));
        }
    }
    Ok(())
}

/// The line of the record after `offset`. The reader's own count is off after CRLF or a blank line.
fn line_at(text: &str, offset: u64) -> usize {
    let (before, after) = text.as_bytes().split_at((offset as usize).min(text.len()));
    let blank = after.iter().take_while(|byte| matches!(byte, b'\r' | b'\n'));
    1 + before.iter().chain(blank).filter(|&&byte| byte == b'\n').count()
}

fn parse_row([key, filename, kind, core_type, native]: [&str; 5]) -> Result<Option<Row>, String> {
    let is_hybrid = match text::folded(kind).as_str() {
        _ if key.starts_with('#') => return Ok(None),
        "core" => false,
        "hybridcore" => true,
        "" if parse_key(key).is_some() => return Err("EventType is missing".into()),
        // Intel adds types, so an unknown one is wrong only if it is garbled or has a core's file.
        _ if !kind.is_ascii()
            || filename.contains("/events/") && filename.ends_with("_core.json") =>
        {
            return Err(format!("EventType {kind:?} is neither `core` nor `hybridcore`"));
        }
        _ => return Ok(None),
    };
    let mut signature = parse_key(key)
        .ok_or_else(|| format!("Family-model {key:?} is not like `GenuineIntel-6-55-[01234]`"))?;
    // A line break would end a line of a build script's output.
    if filename.is_empty() || filename.contains(char::is_control) {
        return Err(format!("Filename {filename:?} is not a path"));
    }
    if is_hybrid {
        let value = |column: &str, cell: &str, most: u64| {
            let value = text::hexadecimal(cell).filter(|&value| value <= most);
            value.ok_or_else(|| format!("{column} {cell:?} is not a number from 0x0 to {most:#x}"))
        };
        let core_type = value(COLUMNS[3], core_type, 0xFF)? as u8;
        signature = signature.core(core_type, value(COLUMNS[4], native, 0xFF_FFFF)? as u32);
    }
    Ok(Some(Row { signature, filename: filename.into() }))
}
