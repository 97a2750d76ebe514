//! The manual is true: its links lead somewhere, its commands run, and the JSON is as its schema says.

mod commands;
mod links;
mod schema;

use std::path::PathBuf;

use pulldown_cmark::{Event, Options, Parser};

use crate::support::source;

struct Page {
    path: PathBuf,
    text: String,
}

impl Page {
    fn all() -> Vec<Self> {
        let entries = ["", "docs", "docs/runtimes"].into_iter().flat_map(|folder| source(folder).read_dir().unwrap());
        let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
        paths.retain(|path| path.extension() == Some("md".as_ref()));
        paths.sort();
        paths.into_iter().map(Self::read).collect()
    }

    fn read(path: PathBuf) -> Self {
        Self { text: std::fs::read_to_string(&path).unwrap(), path }
    }

    fn events(&self) -> impl Iterator<Item = Event<'_>> {
        Parser::new_ext(&self.text, Options::ENABLE_TABLES)
    }
}
