//! Quick, seeded runs of the fuzz targets.

use crate::fuzzing::{fuzz, targets};
use crate::support::*;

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
    fuzz("recording", targets::recording, 200, &["version-1", "version-1-custom", "version-1-snapshot"].map(unframed));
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
    fuzz("memory", targets::memory, 100, &seeds);
}

#[test]
fn rules() {
    let seeds =
        ["Map<*>::at@libc > p99.9", "f > 1.5 µs", "f(arg0, key:str) -> ret:u8", "shop:order(arg2:str)", "64MiB", "2%"];
    let traceparent = format!("traceparent: 00-{:032x}-{:016x}-01", 7, 9);
    fuzz("rule", targets::rule, 5000, &Vec::from_iter(seeds.into_iter().chain([&*traceparent]).map(Into::into)));
}

#[test]
fn ebpf_programs() {
    let _work = Work::new();
    let program = |seed| crate::bpf_instructions::random_program(&mut fastrand::Rng::with_seed(seed)).concat();
    fuzz("bpf_program", targets::bpf_program, 2000, &Vec::from_iter((0..20).map(program)));
}

#[test]
fn jit_symbols() {
    let words = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let (header, load) = (words(&[0x1_4a69_5444, 40, 0, 0, 0]), words(&[62 << 32, 5, 0, 16, 16, 4, 1]));
    let moved = words(&[64 << 32 | 1, 6, 0, 32, 16, 32, 4, 1]);
    let jitdump = [&[1], &header[..], &load, b"f\0code", &moved].concat();
    fuzz(
        "jit_symbols",
        targets::jit_symbols,
        5000,
        &[jitdump, b"\x000x10 20 JS:*f /a.js:1\n18 4 g\nffffffffffffffff 9 h\n".into()],
    );
}

/// Python 3.12 with one thread, whose one frame is in `f` of `f`. It is then damaged, mostly in its pointers.
#[test]
fn python_structures() {
    use slowcall_recorder::runtimes::{memory::MemoryView, python::LiveInterpreter};
    let mut memory = vec![0; 4096];
    let [code_name, str_name, bytes_name] =
        [b"code\0\0\0\0", b"str\0\0\0\0\0", b"bytes\0\0\0"].map(|name| u64::from_le_bytes(*name));
    // Each structure's address, and its words by their offsets.
    let structures: [(usize, &[(usize, u64)]); 12] = [
        (0, &[(0, 1), (48, 64)]),
        (64, &[(72, 512), (384, 480)]),
        (480, &[(8, 512), (16, 1)]),
        (512, &[(56, 672), (144, 77)]),
        (672, &[(0, 688)]),
        (688, &[(0, 832), (8, 760), (56, 832 + 192)]),
        (760, &[(64, 3 << 48)]),
        (832, &[(0, 1), (8, 1000), (64, 7 << 32), (112, 1120), (128, 1120), (136, 1168)]),
        (1000, &[(24, 1096), (32, 1104), (40, 1112)]),
        (1096, &[(0, code_name), (8, str_name), (16, bytes_name)]),
        (1120, &[(0, 1), (8, 1008), (16, 1), (32, 0x64), (40, 0x66)]),
        (1168, &[(0, 1), (8, 1016), (16, 3), (32, 0xd8)]),
    ];
    for (at, word) in
        structures.iter().flat_map(|(start, words)| words.iter().map(move |(offset, word)| (start + offset, word)))
    {
        memory[at..at + 8].copy_from_slice(&word.to_le_bytes());
    }
    let view = &mut MemoryView::new(&memory);
    let interpreter = LiveInterpreter::find(12, 8, view).unwrap();
    let holder = interpreter.gil(view).unwrap().holder;
    let frames = interpreter.frames(view, holder).unwrap();
    let code = interpreter.code(view, &frames[0]).unwrap();
    assert_eq!(code.at(frames[0].instruction).map(|function| (function.name, function.line)), Some(("f", Some(8))));
    fuzz("python", targets::python, 5000, &[memory[..1208].into()]);
}

#[test]
fn request_texts() {
    let seeds: [&[u8]; 4] = [
        b"\0GET /cart?id=7 HTTP/1.1\r\nHost: shop\r\n\r\n\xffget key\r\n",
        b"\0*3\r\n$3\r\nSET\r\n$1\r\nk\r\n\xfe$1\r\nv\r\n\xff*2\r\n$4\r\nAUTH\r\n$1\r\np\r\n",
        b"\0P\0\0\0\x12s\0select $1\0\0\0\xffB\0\0\0\x14\0s\0\0\x01\0\0\0\x01\0\0\0\x017\xffQ\0\0\0\x0dselect 1\0",
        b"\0\x09\0\0\0\xfe\x16select ?\xff\x0a\0\0\0\x17\x01\0\0\0\0\xff\x09\0\0\0\x03select 1",
    ];
    fuzz("request_text", targets::request_text, 20_000, &seeds.map(Into::into));
}
