//! The manual's pages, and the blocks of code in them.

use super::running::Step;
use pmu_tests::workspace;
use std::fs;

pub(crate) struct Page {
    /// From the top of the workspace.
    pub(super) name: String,
    pub(crate) blocks: Vec<Block>,
}

pub(crate) struct Block {
    /// Its page and line.
    pub(super) place: String,
    /// All that follows the opening fence.
    pub(super) language: String,
    pub(super) is_indented: bool,
    pub(crate) text: String,
}

/// The README and all of `docs`, so that a new page cannot be forgotten.
pub(super) fn all() -> Vec<Page> {
    let entries = fs::read_dir(workspace().join("docs")).unwrap();
    let names = entries.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    let mut names: Vec<_> = names.filter(|name| name.ends_with(".md")).collect();
    names.push("README.md".into());
    names.sort();
    names.iter().map(|name| Page::read(name)).collect()
}

impl Page {
    pub(crate) fn read(name: &str) -> Self {
        Self::parse(name, &fs::read_to_string(workspace().join(name)).unwrap())
    }

    pub(super) fn parse(name: &str, text: &str) -> Self {
        let (mut blocks, mut lines) = (Vec::new(), text.lines().zip(1..));
        while let Some((line, number)) = lines.next() {
            let Some((indent, language)) = line.split_once("```") else { continue };
            let inside = lines.by_ref().map(|it| it.0).take_while(|line| line.trim() != "```");
            let text = inside.map(|it| format!("{}\n", it.strip_prefix(indent).unwrap_or(it)));
            let (place, is_indented) = (format!("{name}:{number}"), !indent.is_empty());
            blocks.push(Block {
                place,
                language: language.into(),
                is_indented,
                text: text.collect(),
            });
        }
        Self { name: name.into(), blocks }
    }

    pub(crate) fn steps(&self) -> Vec<Step> {
        self.blocks.iter().flat_map(Block::steps).collect()
    }
}

impl Block {
    /// The commands of an `sh` or a `console` block.
    fn steps(&self) -> Vec<Step> {
        let (text, mut steps) = (self.text.replace("\\\n", " "), Vec::new());
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            match (&*self.language, line.strip_prefix("$ ")) {
                ("sh", _) if !line.starts_with('#') => steps.push(Step::new(&self.place, line)),
                ("console", Some(command)) => steps.push(Step::new(&self.place, command)),
                ("console", None) => steps.last_mut().expect(&self.place).shown.push(line.into()),
                _ => {}
            }
        }
        steps
    }
}
