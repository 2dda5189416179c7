//! Moves a target's inputs between the repository and a directory of libFuzzer's.

use std::path::Path;
use std::{fs, io};

fn main() -> io::Result<()> {
    let usage = || io::Error::other("usage: corpus unpack|keep TARGET DIRECTORY");
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [verb, name, directory] = &arguments[..] else { return Err(usage()) };
    let target = pmu_fuzz::ALL.into_iter().find(|it| it.name == name).ok_or_else(usage)?;
    let directory = Path::new(directory);
    match verb.as_str() {
        "keep" => target.keep(directory),
        "unpack" => {
            fs::create_dir_all(directory)?;
            let mut inputs = target.inputs()?.into_iter();
            inputs.try_for_each(|(name, input)| fs::write(directory.join(name), input))
        }
        _ => Err(usage()),
    }
}
