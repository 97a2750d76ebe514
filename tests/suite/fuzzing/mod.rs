//! Quick, seeded runs of the fuzz targets, and the inputs with which a fuzzer has made one fail.

mod targets;

use std::path::PathBuf;

use crate::support::*;

/// Runs the target on each seed, on mutations of them, and on the files in `tests/fuzzed/NAME`.
fn shake(name: &str, target: fn(&[u8]), rounds: usize, seeds: &[Vec<u8>]) {
    if let Some(folder) = std::env::var_os("FUZZ_CORPUS").map(|corpus| PathBuf::from(corpus).join(name)) {
        std::fs::create_dir_all(&folder).unwrap();
        return seeds
            .iter()
            .zip(0..)
            .for_each(|(seed, number)| std::fs::write(folder.join(format!("seed-{number}")), seed).unwrap());
    }
    for entry in std::fs::read_dir(source(&format!("tests/fuzzed/{name}"))).into_iter().flatten() {
        target(&zstd::decode_all(std::fs::File::open(entry.unwrap().path()).unwrap()).unwrap());
    }
    let random = &mut fastrand::Rng::with_seed(1);
    for (round, seed) in seeds.iter().cycle().take(rounds).enumerate() {
        let mut input = seed.clone();
        for _ in 0..random.usize(1..8) * usize::from(round >= seeds.len()) {
            let at = random.usize(..input.len());
            input[at] =
                [random.u8(..), input[at] ^ 1 << random.u8(..8), input[random.usize(..input.len())]][random.usize(..3)];
        }
        println!("round {round}");
        target(&input);
    }
}

#[test]
fn recordings() {
    let unframed = |name: &str| {
        let bytes = std::fs::read(source(&format!("tests/recordings/{name}.data"))).unwrap();
        let (mut rest, mut input) = (&bytes[16..], Vec::new());
        while let Some((header, after)) = rest.split_first_chunk::<24>() {
            let stored;
            (stored, rest) = after.split_at(u32::from_le_bytes(header[8..12].try_into().unwrap()) as usize);
            input.extend(targets::SYNC.into_iter().chain([header[4]]));
            input.extend(if header[6] == 0 { stored.into() } else { zstd::decode_all(stored).unwrap() });
        }
        input
    };
    let _work = Work::new();
    shake("recording", targets::recording, 200, &["version-1", "version-1-custom", "version-1-snapshot"].map(unframed));
}

#[test]
fn shared_memory() {
    let random = &mut fastrand::Rng::with_seed(1);
    let mut write =
        || [random.u8(..9), random.u8(..40), 0].into_iter().chain((random.u64(..) >> random.u8(..64)).to_le_bytes());
    let seeds = Vec::from_iter(
        (0..16).map(|options| Vec::from_iter([options].into_iter().chain((0..200).flat_map(|_| write())))),
    );
    let _work = Work::new();
    shake("memory", targets::memory, 100, &seeds);
}

#[test]
fn rules() {
    let seeds =
        ["Map<*>::at@libc > p99.9", "f > 1.5 µs", "f(arg0, key:str) -> ret:u8", "shop:order(arg2:str)", "64MiB", "2%"];
    let traceparent = format!("traceparent: 00-{:032x}-{:016x}-01", 7, 9);
    shake("rule", targets::rule, 5000, &Vec::from_iter(seeds.into_iter().chain([&*traceparent]).map(Into::into)));
}

#[test]
fn binaries() {
    let work = Work::new();
    let builds = [
        "gcc -O2 -g -pthread workloads/orders.c",
        "gcc -O2 -s programs/jump_tables.c",
        "g++ -O2 programs/cxx_exceptions.cpp",
        "clang-19 -O2 -fxray-instrument -fxray-instruction-threshold=1 -fno-xray-link-deps programs/tail_calls.c",
    ];
    let build = |line: &str| {
        work.ok(&format!("cd '{}' && {line} -Wl,-z,noseparate-code -o \"$OLDPWD/built\"", source("tests").display()));
        std::fs::read(work.path("built")).unwrap()
    };
    shake("planner", targets::planner, 1000, &builds.map(build));
}

#[test]
fn ebpf() {
    let work = Work::new();
    let objects = ["MAPS", "WRONG", "trigger"].map(|name| {
        work.ok(&format!("llvm-strip-19 --strip-debug {}", work.bpf(name)));
        std::fs::read(work.path(&format!("{name}.o"))).unwrap()
    });
    shake("bpf_object", targets::bpf_object, 3000, &objects);
    let program = |seed| crate::bpf_instructions::random_program(&mut fastrand::Rng::with_seed(seed)).concat();
    shake("bpf_program", targets::bpf_program, 2000, &Vec::from_iter((0..20).map(program)));
}
