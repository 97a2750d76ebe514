//! Bad input gets a clear error, before the command starts, and loses nothing.

use std::os::unix::fs::PermissionsExt;

use crate::support::{Work, status, text};

fn with_byte(work: &Work, name: &str, offset: usize, value: u8) {
    let mut bytes = std::fs::read("/bin/echo").unwrap();
    bytes[offset] = value;
    work.write("edited", bytes);
    work.ok(&format!("install edited {name}"));
}

#[test]
fn a_command_that_cannot_be_traced_is_not_started() {
    let work = Work::new();
    work.write("slowcall.data", "SLOWCALL, the last recording");
    with_byte(&work, "arm", 18, 183);
    work.write("start.s", ".globl _start\n_start: hlt\n");
    work.ok("as --32 start.s -o start.o && ld -m elf_i386 start.o -o narrow && echo 'int main() {}' >main.c");
    work.ok("head -c 9000 /bin/echo >cut && mkdir folder");
    work.ok("gcc main.c -Wl,--dynamic-linker=/no/such/loader -o homeless && echo 'echo hi' >bare");
    work.ok(r"printf '#!/no/such/shell\n' >lost && printf '#!/bin/sh\r\necho hi\r\n' >windows && chmod +x cut lost windows bare");
    let cases: [(&str, &[&str]); 11] = [
        ("no-such-command", &["no-such-command: command not found"]),
        ("main.c", &["command not found", "./main.c"]),
        ("./main.c", &["./main.c is not executable"]),
        ("./folder", &["is not a file"]),
        ("./lost", &["./lost", "interpreter", "/no/such/shell"]),
        ("./windows", &["Windows line endings"]),
        ("./bare", &["#!"]),
        ("./homeless", &["dynamic loader", "/no/such/loader"]),
        ("./narrow", &["32-bit"]),
        ("./arm", &["Arm"]),
        ("./cut", &["damaged ELF"]),
    ];
    for (command, words) in cases {
        work.refuses(&format!("slowcall record -- {command} started"), 1, words);
    }
    for (binary, words) in &cases[8..] {
        work.refuses(&format!("slowcall functions {binary}"), 1, words);
    }
    assert_eq!(work.read("slowcall.data"), "SLOWCALL, the last recording");
}

#[test]
fn an_output_that_cannot_be_written_is_found_before_the_command_starts() {
    let work = Work::new();
    for (output, why) in
        [("missing/out", "No such file"), (".", "folder"), ("/dev/full", "No space"), ("/proc/out", "/proc/out")]
    {
        work.refuses(&format!("slowcall record -o {output} -- echo started"), 1, &["can't write the recording", why]);
    }
}

#[test]
fn a_recording_is_private_and_the_last_one_is_kept() {
    let work = Work::new();
    work.ok("slowcall record -- true; cp slowcall.data last; umask 0; slowcall record -- true");
    assert_eq!(work.path("slowcall.data").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    work.ok("cmp last slowcall.data.old");
}

#[test]
fn wrong_usage_says_what_to_write() {
    let work = Work::new();
    let cases = [
        ("--min-duration 5", "add a unit"),
        ("--buffer-size 64", "MiB"),
        ("--buffer-size 2GiB", "1.00 GiB"),
        ("--budget 2", "%"),
        ("--budget 0", "off"),
        ("--only @", "NAME@MODULE"),
        ("--debug-dir missing", "No such file"),
        ("-p 1", "cannot be used with"),
    ];
    for (options, word) in cases {
        work.refuses(&format!("slowcall record {options} -- echo started"), 2, &[word]);
    }
    work.refuses("slowcall record", 2, &["COMMAND"]);
    work.ok("slowcall record --min-duration '1.5 MS' --budget ' 5 %' --buffer-size 1m -- true");
}

#[test]
fn a_damaged_binary_gets_an_answer_or_a_refusal() {
    let work = Work::new();
    let (clean, mut dice) =
        (std::fs::read(work.workload("stalls").path("stalls")).unwrap(), fastrand::Rng::with_seed(1));
    let mut answered = 0;
    for round in 0..300 {
        let mut bytes = clean.clone();
        for _ in 0..1 + round % 30 {
            // The headers at both ends are where a flip matters most.
            let at = [dice.usize(..1024), clean.len() - 1 - dice.usize(..2048), dice.usize(..clean.len())][round % 3];
            bytes[at] ^= 1 << dice.u8(..8);
        }
        work.write("damaged", bytes);
        let output = work.run("slowcall functions damaged");
        assert!(
            status(output.status) == 0 || text(&output.stderr).starts_with("slowcall: damaged "),
            "round {round}: {}",
            text(&output.stderr)
        );
        answered += usize::from(output.status.success());
    }
    assert!((50..300).contains(&answered));
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let work = Work::new();
    work.workload("stalls").ok("slowcall record -- ./stalls none");
    assert_eq!(work.ok("{ slowcall calls | head -1; } 2>&1").lines().count(), 1);
}
