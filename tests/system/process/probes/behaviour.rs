//! Each program in `tests/programs` behaves traced as it does untraced, with exact counts and parents.
//!
//! A program's header says what to expect: `flags` for the compiler, `calls: NAME N`,
//! `parent: CHILD PARENT`, `may-skip` for functions that may be skipped with a reason, and `needs: glibc`.

use std::path::Path;

use crate::support::{EVERYTHING, Libc, Work, source, status, text};

const SLEDS: &str = "-fxray-instrument -fxray-instruction-threshold=1 -fno-xray-link-deps";
const LIGHT: &str = "--timing light";

fn header<'a>(code: &'a str, key: &str) -> Vec<Vec<&'a str>> {
    let prefix = format!("// {key}: ");
    code.lines().filter_map(|line| line.strip_prefix(&prefix)).map(|line| line.split(' ').collect()).collect()
}

fn check(work: &Work, program: &Path, compiler: &str, recorder: &str) -> Result<(), String> {
    let code = std::fs::read_to_string(program).unwrap();
    work.ok(&format!("{compiler} {} '{}' -o program", header(&code, "flags").concat().join(" "), program.display()));
    let plugin = program.with_extension("lib.c");
    if plugin.exists() {
        work.ok(&format!("{compiler} -shared -fPIC '{}' -o plugin.so", plugin.display()));
    }
    let plain = work.run("exec ./program ./plugin.so");
    let traced = work.run(&format!("{recorder} {EVERYTHING} --no-children -- ./program ./plugin.so"));
    if (status(traced.status), &traced.stdout) != (status(plain.status), &plain.stdout) {
        return Err(format!(
            "its behaviour changed: {}, {}{}",
            traced.status,
            text(&traced.stdout),
            text(&traced.stderr)
        ));
    }

    let (report, calls) = (work.report(), work.calls());
    // A light probe keeps only the long calls, so there are no parents to check.
    let keeps_all = !recorder.contains(LIGHT);
    let counted: u64 = report.rows().iter().map(|row| row["calls"].as_u64().unwrap()).sum();
    if keeps_all && counted != calls.0.len() as u64 {
        return Err(format!("{counted} calls were counted and {} kept", calls.0.len()));
    }
    let may_skip = header(&code, "may-skip").concat();
    let is_excused = |name: &str| may_skip.contains(&name) && report.is_skipped(name);
    for line in header(&code, "calls") {
        let expected = if is_excused(line[0]) { 0 } else { line[1].parse().unwrap() };
        if report.count(line[0]) != expected || (keeps_all && calls.of(line[0]).len() as u64 != expected) {
            return Err(format!("{} has {} calls, {} kept", line[0], report.count(line[0]), calls.of(line[0]).len()));
        }
    }
    let wrong = header(&code, "parent")
        .into_iter()
        .find(|line| keeps_all && !line.iter().any(|name| is_excused(name)) && calls.parents(line[0]) != [line[1]]);
    wrong.map_or(Ok(()), |line| Err(format!("{} is under {:?}", line[0], calls.parents(line[0]))))
}

/// Whether the program can be built against the C library that this run of the suite is for.
fn suits_libc(program: &Path) -> bool {
    let Some(libc) = Libc::under_test().filter(|libc| libc.is_musl()) else { return true };
    let needs_glibc = !header(&std::fs::read_to_string(program).unwrap(), "needs").is_empty();
    let needs_loader = program.with_extension("lib.c").exists();
    program.extension().unwrap() == "c" && !needs_glibc && !(needs_loader && libc.is_static())
}

/// `compilers` go with a file's extension. With no `names`, every program is checked.
fn check_all(compilers: &[(&str, &str)], recorder: &str, names: &[&str]) {
    let work = Work::new();
    let (mut failures, mut checked) = (Vec::new(), 0);
    for entry in std::fs::read_dir(source("tests/programs")).unwrap() {
        let path = entry.unwrap().path();
        let (name, extension) = path.file_name().unwrap().to_str().unwrap().split_once('.').unwrap();
        let Some((_, compiler)) = compilers.iter().find(|(own, _)| *own == extension) else { continue };
        if names.is_empty() || names.contains(&name) {
            checked += 1;
            let failure = suits_libc(&path).then(|| check(&work, &path, compiler, recorder).err()).flatten();
            failures.extend(failure.map(|why| format!("{name}: {why}")));
        }
    }
    assert!(checked >= names.len().max(1));
    assert!(failures.is_empty(), "{failures:#?}");
}

/// Loading the kernel's side takes longer than most of these programs do, so only one build of each has it.
const RECORD: &str = "slowcall record --kernel off";
const GCC: [(&str, &str); 2] = [("c", "gcc -O2"), ("cpp", "g++ -O2")];
/// The programs that lean hardest on the clock, the rings and the threads' state.
const STRESSING: [&str; 9] = [
    "abi_vectors",
    "flags_kept",
    "fork_threads",
    "ipa_ra",
    "longjmp",
    "many_threads",
    "signal_storm",
    "small_stacks",
    "tail_calls",
];

#[test]
fn built_by_gcc_and_rustc() {
    check_all(&[GCC[0], GCC[1], ("rs", "rustc -O")], "slowcall record", &[]);
}

#[test]
fn built_by_clang() {
    check_all(&[("c", "clang-19 -O2"), ("cpp", "clang++-19 -O2")], RECORD, &[]);
}

#[test]
fn built_with_sleds() {
    let (c, cpp) = (format!("clang-19 -O2 {SLEDS}"), format!("clang++-19 -O2 {SLEDS}"));
    check_all(&[("c", &c), ("cpp", &cpp), ("rs", "RUSTC_BOOTSTRAP=1 rustc -O -Zinstrument-xray=always")], RECORD, &[]);
}

#[test]
fn built_for_a_fixed_address_and_with_branch_targets() {
    let names =
        ["asm_text_data", "cold_split", "cxx_exceptions", "entry_loop", "jump_tables", "label_offsets", "tail_calls"];
    check_all(&[("c", "gcc -O2 -fno-pie -no-pie"), ("cpp", "g++ -O2 -fno-pie -no-pie")], RECORD, &names);
    check_all(&[("c", "gcc -O2 -fcf-protection"), ("cpp", "g++ -O2 -fcf-protection")], RECORD, &names);
}

#[test]
fn linked_statically() {
    let names = ["cxx_exceptions", "fork", "longjmp", "many_threads", "signal_storm", "thread_cancel", "vfork_spawn"];
    check_all(&[("c", "gcc -O2 -static-pie"), ("cpp", "g++ -O2 -static")], RECORD, &names);
}

#[test]
fn with_musl() {
    let names = ["fork_threads", "longjmp", "many_threads", "signal_storm", "tail_calls", "vfork_spawn"];
    check_all(&[("c", "musl-gcc -O2")], RECORD, &[&names[..], &["lazy_tail"]].concat());
    check_all(&[("c", "musl-gcc -O2 -static")], RECORD, &names);
}

#[test]
fn under_the_light_probe() {
    check_all(&[GCC[0], GCC[1], ("rs", "rustc -O")], &format!("{RECORD} {LIGHT}"), &[]);
    check_all(&GCC, &format!("GLIBC_TUNABLES=glibc.pthread.rseq=0 {RECORD} {LIGHT}"), &STRESSING);
    check_all(
        &[("c", "musl-gcc -O2 -static")],
        &format!("{RECORD} {LIGHT}"),
        &["many_threads", "signal_storm", "vfork_spawn"],
    );
}

#[test]
fn without_rseq() {
    check_all(&GCC, &format!("GLIBC_TUNABLES=glibc.pthread.rseq=0 {RECORD}"), &STRESSING);
}

#[test]
fn with_the_monotonic_clock() {
    check_all(&GCC, &format!("{RECORD} --clock monotonic"), &STRESSING);
}

#[test]
fn with_a_ring_for_each_thread() {
    check_all(&GCC, &format!("{RECORD} --buffers per-thread"), &STRESSING);
}

#[test]
fn with_values_captured_and_ebpf_at_every_entry_and_return() {
    let work = Work::new();
    let options = format!("--capture '*(arg0, arg7) -> ret' --bpf '{}'", work.path(&work.bpf("EVERYWHERE")).display());
    let names =
        [&STRESSING[..], &["coroutines", "cxx_exceptions", "red_zone", "seccomp", "signal_altstack", "vfork_spawn"]]
            .concat();
    check_all(&GCC, &format!("{RECORD} {options}"), &names);
}

#[test]
fn sleds_are_used_where_a_binary_has_them() {
    let work = Work::new();
    let program = source("tests/programs/tail_calls.c");
    for (flags, method) in [(SLEDS, "sled"), ("", "patch")] {
        work.ok(&format!("clang-19 -O2 {flags} '{}' -o program", program.display()));
        let listing = work.json("functions program");
        let rows = listing["functions"].as_array().unwrap();
        for name in ["direct", "indirect", "finish", "main"] {
            assert_eq!(rows.iter().find(|row| row["name"] == name).unwrap()["method"], method, "{name}");
        }
    }
}
