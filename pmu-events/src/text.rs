//! Reading a text file as editors and shells save it.

use crate::Error;
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// The size in bytes of the largest file that is read. Intel's largest core file has 2 MB.
const MAX_FILE_SIZE: u64 = 16 << 20;

/// The text of a file in UTF-8, or in UTF-16 with a byte-order mark.
pub(crate) fn read(path: &Path) -> Result<String, Error> {
    // Opening a pipe would wait for a writer.
    if !path.metadata().map_err(Error::io(path))?.is_file() {
        return Err(Error::file(path, "it is not a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes))
        .map_err(Error::io(path))?;
    if bytes.len() as u64 > MAX_FILE_SIZE {
        let problem = format!("it is larger than the limit of {} MiB", MAX_FILE_SIZE >> 20);
        return Err(Error::file(path, problem));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// A number in hexadecimal after `0x`, or else in decimal.
pub(crate) fn number(text: &str) -> Option<u64> {
    match hex_digits(text) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

/// A number of a field that Intel writes in hexadecimal. With no `0x`, more than one digit could
/// be meant in either base.
pub(crate) fn hexadecimal(text: &str) -> Option<u64> {
    number(text).filter(|&value| value < 10 || hex_digits(text).is_some())
}

pub(crate) fn hex_digits(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or(text.strip_prefix("0X"))
}

/// The letters and digits of a name, in lower case.
pub(crate) fn folded(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase()).collect()
}
