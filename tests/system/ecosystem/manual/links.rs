//! What the pages refer to: files, headings and options.

use pulldown_cmark::{Event, Tag, TagEnd};

use super::Page;
use crate::support::*;

/// The anchor of each heading, as GitHub makes it.
fn anchors(page: &Page) -> Vec<String> {
    let (mut anchors, mut text) = (Vec::new(), String::new());
    for event in page.events() {
        match event {
            Event::Start(Tag::Heading { .. }) => text.clear(),
            Event::Text(piece) | Event::Code(piece) => text += &piece,
            Event::End(TagEnd::Heading(_)) => {
                text.retain(|letter| letter.is_alphanumeric() || " -_".contains(letter));
                anchors.push(text.to_lowercase().replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
}

fn long_options(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '-')
        .filter(|word| word.strip_prefix("--").is_some_and(|name| name.starts_with(char::is_alphabetic)))
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in Page::all() {
        for event in page.events() {
            let Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) = event else { continue };
            let (file, anchor) = dest_url.split_once('#').unwrap_or((&dest_url, ""));
            let target = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
            let is_there =
                target.exists() && (anchor.is_empty() || anchors(&Page::read(target)).iter().any(|it| it == anchor));
            if !is_there && !file.starts_with("https://") {
                broken.push(format!("{}: {dest_url}", page.path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_manual_and_the_help_have_the_same_options() {
    let (work, pages) = (Work::new(), Page::all());
    let overview = work.ok("slowcall --help");
    let listed = overview.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands = Vec::from_iter(listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next()));
    assert!(commands.contains(&"record"), "{overview}");
    let mut faults = Vec::new();
    for command in commands.into_iter().filter(|command| !["", "help"].contains(command)) {
        let help = work.ok(&format!("slowcall {command} --help"));
        let is_told = |option: &str| pages.iter().any(|page| long_options(&page.text).any(|it| it == option));
        faults.extend(long_options(&help).filter(|it| !is_told(it)).map(|it| format!("no page has {command} {it}")));
        for event in pages.iter().filter(|page| !page.path.ends_with("CHANGELOG.md")).flat_map(Page::events) {
            let Event::Code(code) = event else { continue };
            let Some(arguments) = code.trim_start_matches("slowcall ").strip_prefix(&format!("{command} ")) else {
                continue;
            };
            // What follows a bare `--` is the traced command's.
            let own = arguments.split("-- ").next().unwrap_or_default();
            let unknown = long_options(own).filter(|option| !long_options(&help).any(|it| it == *option));
            faults.extend(unknown.map(|option| format!("{command} has no {option}")));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
