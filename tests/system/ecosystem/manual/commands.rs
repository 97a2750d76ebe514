//! Runs the blocks of shell in the manual. `hosts::recipes` runs those of production.md, which need systemd and Docker.

use pulldown_cmark::{CodeBlockKind, Event, Tag};

use super::Page;
use crate::support::*;

fn shell_blocks(page: &Page) -> Vec<String> {
    let events = Vec::from_iter(page.events());
    let blocks = events.windows(2).filter_map(|pair| match pair {
        [Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))), Event::Text(code)] if &**language == "sh" => {
            Some(code.to_string())
        }
        _ => None,
    });
    blocks.collect()
}

/// Puts in what a reader would: a process, a program, an address. `manual.sh` sets the variables.
fn filled_in(block: &str) -> String {
    let pid = if block.contains("jcmd") {
        "$java"
    } else if block.contains("postgresql:") {
        "$postgres"
    } else {
        "$redis"
    };
    let replacements = [
        ("PID", pid),
        ("--unit nginx", "-p $redis"),
        ("COMMAND", "./shop"),
        ("MASTER", "local"),
        ("clang ", "clang-19 "),
        ("/usr/lib/postgresql/15/bin", "$postgresql_bin"),
        ("/shared/tables", "$tables"),
        ("https://collector.example", "http://localhost"),
    ];
    // These two build slowcall and run its tests.
    let lines = block.lines().filter(|line| !line.starts_with("cargo ") && !line.starts_with("scripts/test"));
    let block = String::from_iter(lines.map(|line| format!("{line}\n")));
    replacements.into_iter().fold(block, |block, (from, to)| block.replace(from, to))
}

#[test]
#[ignore = "needs root"]
fn every_command_runs() {
    let work = Work::new();
    work.workload("orders").workload("hosts").ok("mkdir blocks");
    let mut seen = Vec::new();
    for page in Page::all().iter().filter(|page| !page.path.ends_with("production.md")) {
        for block in shell_blocks(page).iter().map(|block| filled_in(block)) {
            if !seen.contains(&block) {
                work.write(&format!("blocks/{:02}-{}", seen.len(), page.path.file_stem().unwrap().display()), &block);
                seen.push(block);
            }
        }
    }
    let (script, (bin, _)) = (source("tests/recipes/manual.sh"), postgresql());
    let said = work.ok(&format!("unshare --net --pid --mount-proc --kill-child '{}' {bin}", script.display()));
    assert!(seen.len() > 20 && said.lines().filter(|line| line.starts_with("ran ")).count() == seen.len(), "{said}");
}
