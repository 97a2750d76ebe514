//! `-o` replaces nothing but what slowcall wrote itself, and has finished writing.

use crate::support::{Work, source};

const FLIGHT: &str = "--when 'offcpu > 60s'";

fn with_sample() -> Work {
    let work = Work::new();
    work.ok(&format!("cp '{}' slowcall.data", source("tests/recordings/version-1.data").display()));
    work
}

/// Each file's name, kind, target and checksum.
fn listing(work: &Work) -> String {
    work.ok("rm -rf .cache; find . -printf '%p %y %l\\n' | sort; find . -type f ! -name slowcall | sort | xargs cksum")
}

#[test]
fn record_leaves_every_other_kind_of_file_alone() {
    let work = with_sample();
    work.ok("echo mine >notes; ln -s notes link; ln -s nowhere dangling; echo mine >slowcall.data.old");
    work.ok("cp slowcall.data linked; ln -s notes linked.old; mkdir a b; cp notes a/summary.data");
    work.ok("cp slowcall.data b/summary.data; cp notes b/summary.data.old");
    let before = listing(&work);
    let foreign = "is not a slowcall recording";
    for (output, words) in [
        ("notes", foreign),
        ("link", foreign),
        ("dangling", "link"),
        ("slowcall.data", "slowcall.data.old is not"),
        ("linked", "linked.old is not"),
    ] {
        for mode in ["", FLIGHT] {
            work.refuses(&format!("slowcall record {mode} -o {output} -- echo started"), 1, &[output, words]);
        }
    }
    for folder in ["a", "b"] {
        work.refuses(&format!("slowcall record {FLIGHT} -o {folder} -- echo started"), 1, &["summary.data", foreign]);
    }
    assert_eq!(listing(&work), before);
}

#[test]
fn record_moves_a_recording_aside_even_a_damaged_one_and_a_link_stays_a_link() {
    let work = with_sample();
    work.ok("ln -s slowcall.data link; cp slowcall.data before; slowcall record -o link -- true");
    work.ok("test -L link && cmp before slowcall.data.old && ! cmp -s before link && slowcall report link");
    work.ok("head -c 12 before >cut; touch empty; for name in cut empty cut empty; do slowcall record -o $name -- true || exit; done");
}

#[test]
fn a_recording_or_a_folder_that_is_being_written_is_not_taken() {
    let work = Work::new();
    work.workload("outliers");
    let mut first = work.serve("slowcall record -o live -- outliers");
    for mode in ["", FLIGHT] {
        let words = ["being written", &first.pid().to_string()];
        work.refuses(&format!("slowcall record {mode} -o live -- echo started"), 1, &words);
    }
    work.ok("mv live live.old; slowcall record -o live -- true");
    work.refuses("slowcall record -o live -- echo started", 1, &["live.old is being written"]);
    assert_eq!(first.finish().0, 0);
    assert_eq!(work.json("report live.old")["complete"], true);
    work.ok("slowcall record -o live -- true");

    let mut first = work.serve(&format!("slowcall record {FLIGHT} -o folder -- outliers"));
    work.refuses(&format!("slowcall record {FLIGHT} -o folder -- echo started"), 1, &["another slowcall"]);
    work.write("folder/summary.data", "mine");
    first.finish();
    assert_eq!(work.read("folder/summary.data"), "mine");
}

#[test]
fn an_export_replaces_an_export_and_nothing_else() {
    let work = with_sample();
    let formats = ["perfetto", "chrome", "folded", "pprof", "dot", "otlp"];
    let commands = formats.map(|format| format!("slowcall export --format {format} -o"));
    let commands = Vec::from_iter(commands.into_iter().chain(["slowcall view --html".into()]));
    work.ok("touch out");
    commands.iter().chain(&commands[..1]).for_each(|command| _ = work.ok(&format!("{command} out")));

    work.ok("echo 'buy eggs 12' >notes; ln -s notes link; gzip -k notes; echo '{}' >notes.json; ln slowcall.data hard");
    work.ok("head -c 20 slowcall.data >cut; mkdir a b; cp notes a/metadata; cp slowcall.data b/stream_0");
    let before = listing(&work);
    for command in &commands {
        for output in ["notes", "link", "notes.gz", "notes.json", "slowcall.data", "hard", "cut"] {
            work.refuses(&format!("{command} {output}"), 1, &[output, "would be lost"]);
        }
    }
    for folder in ["a", "b"] {
        work.refuses(&format!("slowcall export --format ctf -o {folder}"), 1, &["has other files"]);
    }
    assert_eq!(listing(&work), before);
}
