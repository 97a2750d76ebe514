//! Each takes any bytes, and must neither panic nor take long. `scripts/fuzz` builds this file with libFuzzer.

use std::collections::HashSet;
use std::fs::File;
use std::io::{Write, sink};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::memfd::{MFdFlags, memfd_create};
use slowcall::export::{Chrome, ExportSource, Exporter, Otlp, Perfetto, dot, folded, pprof};
use slowcall::view::{OpenedFile, View, standalone};
use slowcall_analysis::explain;
use slowcall_analysis::index::functions::FunctionTable;
use slowcall_analysis::index::recording::RecordingIndex;
use slowcall_analysis::marks::request_id::RequestId;
use slowcall_analysis::requests::{AlignedRequests, LegStore, SlowestRequests};
use slowcall_analysis::stats::cpu_profile::CpuProfile;
use slowcall_analysis::stats::report::ReportMerger;
use slowcall_analysis::units::Focus;
use slowcall_format::Recording;
use slowcall_format::base::histogram::Histogram;
use slowcall_format::base::units::{Bytes, Nanos, Share, Ticks};
use slowcall_instrument::abi::geometry::{RingMode, ShmLayout};
use slowcall_instrument::abi::layout::PAGE_OWNERS;
use slowcall_instrument::arch::x86_64::planner::{self, results};
use slowcall_instrument::ebpf::{self, flow};
use slowcall_instrument::elf::debug::{DebugSearch, parameters};
use slowcall_instrument::elf::go::GoTable;
use slowcall_instrument::elf::{Contents, ElfFile, usdt};
use slowcall_recorder::binaries::planning::ModulePlan;
use slowcall_recorder::runtimes::jit;
use slowcall_recorder::runtimes::memory::MemoryView;
use slowcall_recorder::runtimes::python::LiveInterpreter;
use slowcall_recorder::shm::{SharedMemory, flight, gates, histograms, messages, rings, stacks, wait_records};
use slowcall_recorder::{Capture, RequestText, Rule, Usdt};

pub const SYNC: [u8; 4] = *b"\xf5cnk";

fn file_of(bytes: &[u8]) -> (File, PathBuf) {
    let mut file = File::from(memfd_create("input", MFdFlags::MFD_ALLOW_SEALING | MFdFlags::MFD_CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd()).into();
    (file, path)
}

/// Checksums would turn every change away, so the input is chunks without them: each a sync word, a kind and a payload.
fn framed(input: &[u8]) -> Vec<u8> {
    let sealed = |bytes: Vec<u8>| [&bytes[..], &crc32fast::hash(&bytes).to_le_bytes()].concat();
    let starts = Vec::from_iter((0..input.len()).filter(|&at| input[at..].starts_with(&SYNC)).chain([input.len()]));
    let mut bytes = sealed(b"SLOWCALL\x01\0\0\0".into());
    for (&kind, payload) in starts.windows(2).filter_map(|edges| input[edges[0] + 4..edges[1]].split_first()) {
        let words = [kind.into(), payload.len() as u32, payload.len() as u32, crc32fast::hash(payload)];
        bytes.extend(sealed([&SYNC, words.map(u32::to_le_bytes).as_flattened()].concat()));
        bytes.extend(payload);
    }
    bytes
}

pub fn recording(input: &[u8]) {
    let (_file, path) = file_of(&framed(input));
    let recording = Recording::open(&path).unwrap();
    ReportMerger::of(&recording).finish();
    CpuProfile::default().add(&recording, |_| false);

    let (rows, timeline) = (FunctionTable::new(&recording), recording.timeline());
    let indexed = RecordingIndex::new(&recording, &rows, &timeline);
    for stall in explain::explain_indexed(&indexed, Focus::EVERYWHERE).stalls {
        drop((stall.headline(), stall.circumstances(), serde_json::to_string(&stall).unwrap()));
    }
    let (mut slowest, mut store) = (SlowestRequests::new(1), LegStore::default());
    slowest.add(&recording);
    for request in slowest.take() {
        store.add(&path, &recording, &request.id, &HashSet::new());
        AlignedRequests::new(&store, &request.id).trace(&request.id);
    }

    // One reader for each input is enough, and several times as fast.
    let mut exporter: Box<dyn Exporter> = match crc32fast::hash(input) % 7 {
        0 => Box::new(Perfetto::new(sink())),
        1 => Box::new(Chrome::new(sink()).unwrap()),
        2 => Box::new(Otlp::to_file(sink(), None).unwrap()),
        3 => folded(sink()),
        4 => pprof(sink()),
        5 => dot(sink()),
        _ => {
            return drop(standalone(&View::new(
                "",
                &[OpenedFile::new("", Recording::open(&path).unwrap(), None)],
                Vec::new(),
            )));
        }
    };
    let (zero, flows) = (Nanos(0), &Default::default());
    let source =
        ExportSource { index: &indexed, label: "", shift: zero, since: zero, was_in_previous: &|_| false, flows };
    drop(exporter.add(&source).and_then(|()| exporter.finish()));
}

/// The first byte picks the layout. Each further eleven write a word near the start of one of its parts.
pub fn memory(input: &[u8]) {
    let Some((&options, writes)) = input.split_first() else { return };
    let rings = if options & 1 == 0 { RingMode::PerCpu } else { RingMode::PerThread(2) };
    let layout = ShmLayout::new(2, 0, 4096, rings, options & 2 != 0).with_custom((options & 4 != 0).then_some(3), 0);
    let shared = SharedMemory::create(file_of(&[]).0, layout, |ticks| Nanos(ticks.0)).unwrap();
    let tables = [0, PAGE_OWNERS, layout.stacks() + 4096, layout.blocks()].map(|offset| offset as u64);
    let rings = [layout.ring(0), layout.ring(1), layout.alarm_ring(), layout.wait_ring()];
    let parts = [&tables[..], &rings.map(|ring| ring.offset), &[layout.capture_slot(4096)]].concat();

    let (mut calls, mut notes) = (rings::RingReader::new(&shared), wait_records::WaitRecordReader::default());
    let (mut alarms, mut messages) = (flight::AlarmReader::default(), messages::MessageAssembler::default());
    for round in writes.as_chunks::<11>().0.chunks(64) {
        for [part, low, high, word @ ..] in round {
            let offset =
                parts[usize::from(*part) % parts.len()] + u64::from(u16::from_le_bytes([*low, *high]) % 1024) * 8;
            shared.word(offset.min(layout.shared_size() - 8)).store(u64::from_le_bytes(*word), Relaxed);
        }
        let taken = calls.drain(&shared, u64::MAX, options & 8 != 0, |record| _ = messages.add(&record));
        assert!(taken <= u64::from(layout.ring_count()) * layout.ring_records);
        assert!(notes.drain(&shared, |record| assert!(record.text.len() <= 280)) <= layout.wait_ring().records);
        assert!(flight::recent(&shared, rings[0], Ticks(1)).records.len() as u64 <= layout.ring_records);
        assert!(alarms.take(&shared).len() as u64 <= layout.alarm_ring().records);
        let _ = (calls.lost(&shared), notes.lost(&shared), messages.lost(&shared));
        gates::taken(&shared).iter_mut().for_each(|gate| _ = gate.open(&shared));
        for page in stacks::taken_pages(&shared) {
            page.open_calls(&shared).for_each(|call| drop(call.captured(&shared)));
        }
        for block in histograms::blocks(&shared).take(16) {
            let _ = (
                Histogram::from(Vec::from_iter(block.buckets())).quantile(0.99),
                histograms::longest(&shared, block.probe),
            );
        }
    }
}

/// Whatever people type.
pub fn rule(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(rule) = text.parse::<Rule>() {
        rule.pattern.matches("Map<int>::at(int) const", "libc.so.6");
        rule.pattern.no_match(["at", "é"].iter());
        rule.limit.resolve(&vec![(80, 1 << 40)].into());
        assert_eq!(rule.to_string().parse::<Rule>().map(|again| again.limit), Ok(rule.limit));
    }
    drop((text.parse::<Capture>().map(|it| it.to_string()), text.parse::<Usdt>().map(|it| it.to_string())));
    drop((
        text.parse::<Nanos>().map(|it| it.to_string()),
        text.parse::<Bytes>().map(|it| it.to_string()),
        text.parse::<Share>(),
    ));
    let _ = (RequestId::new(&text).trace_id(), RequestId::new(&text).parent_id());
}

/// An ELF file. What is planned lies in its code or the filler between, has its bytes, and is planned once.
pub fn planner(input: &[u8]) {
    let Ok(file) = ElfFile::new(file_of(input).0) else { return };
    let Ok(contents) = Contents::read(&file, None) else { return };
    let sites = Vec::from_iter(usdt::read(&file).iter().map(|site| site.address));
    let functions = planner::plan(&contents, slowcall_instrument::plan::PlanScope::All, &sites, u64::MAX).functions;
    planner::plan(&contents, slowcall_instrument::plan::PlanScope::Waits, &[], u64::MAX);
    functions.iter().for_each(|function| drop(function.name("")));
    let addresses = || functions.iter().map(|function| function.address);
    if let (None, Some(trail)) =
        DebugSearch::default().find_with_locator(&file, "/".as_ref(), "/nowhere/program".as_ref())
    {
        parameters::read(
            &file,
            &trail,
            &addresses().map(|address| (address, address.0 % 32 == 0)).collect(),
            &["order->customer.name"],
        );
    }
    results::functions_keeping_result(&file, &contents.segments, &addresses().collect());

    let plans = Vec::from_iter(functions.iter().filter_map(|function| function.plan.as_ref().ok()));
    for (at, bytes) in plans.iter().flat_map(|plan| plan.originals()) {
        let (span, end) = (contents.code_span(), at + bytes.len() as u64);
        assert!(span.start <= at && end <= span.end && contents.bytes(at..end) == bytes, "{at:?}");
        assert!(contents.is_code(at) || bytes.iter().all(|byte| matches!(byte, 0 | 0x90 | 0xcc)), "{at:?}");
    }
    let mut windows = Vec::from_iter(plans.iter().flat_map(|plan| &plan.windows));
    windows.sort_by_key(|window| window.start);
    assert!(
        windows.windows(2).all(|pair| pair[0].start + pair[0].original.len() as u64 <= pair[1].start),
        "{windows:x?}"
    );
}

pub fn bpf_object(input: &[u8]) {
    if let Some(object) = ebpf::Object::parse(input).ok().filter(|object| object.maps_size() < 1 << 20) {
        object.maps_as_json(|_, bytes| bytes.iter_mut().take(512).for_each(|byte| *byte = 5));
        object.maps.iter().for_each(|map| drop(object.record_as_json(map, &[5; 40])));
    }
}

/// Instructions, which are compiled and run, and must stay within their memory.
pub fn bpf_program(input: &[u8]) {
    let Ok(code) = flow::ProgramCode::new(input) else { return };
    let mut memory = [0x55; 400];
    drop(slowcall_instrument::arch::x86_64::probe::run_bare(&code, &mut memory[128..264]));
    assert!(memory[..128].iter().chain(&memory[264..]).all(|&byte| byte == 0x55));
}

/// A perf map or a jitdump, by its first byte. It must give the same in pieces as whole.
pub fn jit_symbols(input: &[u8]) {
    let Some((&kind, file)) = input.split_first() else { return };
    let parse = |piece: usize| {
        let (mut format, mut loads) =
            (if kind % 2 == 0 { jit::Format::PerfMap } else { jit::Format::JitDump }, Vec::new());
        let mut ends = (0..file.len()).step_by(piece).skip(1).chain([file.len()]);
        let parsed =
            ends.try_fold(0, |start, end| Some(start + format.parse(&file[start..end], |load| loads.push(load))?));
        (parsed, loads)
    };
    let ((parsed, loads), mut code) = (parse(file.len().max(1)), jit::CodeMap::default());
    let (in_pieces, memory) = (parse(file.len() / 7 + 1), input.to_vec());
    assert!(in_pieces.0 == parsed && in_pieces.1 == loads);
    for load in loads {
        let address = load.start;
        code.add(load, Nanos(0));
        code.name(&memory, None, address, Nanos(u64::MAX));
    }
}

/// The memory of a Python process from address zero on. Its first byte chooses the version, and `_PyRuntime` is at 8.
pub fn python(input: &[u8]) {
    let mut memory = input.to_vec();
    memory.resize(input.len().next_multiple_of(4096), 0);
    let view = &mut MemoryView::new(&memory);
    let Some(interpreter) = input.first().and_then(|version| LiveInterpreter::find(11 + version % 4, 8, view)) else {
        return;
    };
    let _ = (interpreter.gil(view), interpreter.collection(view), interpreter.gil_addresses());
    for (_, state) in interpreter.threads(view).into_iter().take(4) {
        for frame in interpreter.frames(view, state).into_iter().flatten().take(16) {
            interpreter.code(view, &frame).map(|code| code.at(frame.instruction).is_some());
        }
    }
}

/// What a client sends. 0xfe ends a read, and 0xff a request. The first byte says whether the connection's start was seen.
pub fn request_text(input: &[u8]) {
    let Some((&start, requests)) = input.split_first() else { return };
    let mut text = RequestText::new(start % 2 == 0);
    for request in requests.split(|&byte| byte == 0xff) {
        for (index, read) in request.split(|&byte| byte == 0xfe).enumerate() {
            text.add(read, index == 0);
        }
        assert!(text.decode().is_none_or(|text| text.chars().count() <= 256 && !text.contains('\n')));
    }
}

/// A Go program, whose tables are read for every function.
pub fn go_tables(input: &[u8]) {
    let Ok(file) = ElfFile::new(file_of(input).0) else { return };
    let _ = (file.is_go(), file.go_version());
    drop(planner::go::plan(&file, 64 << 20));
    let Some(table) = GoTable::read(file) else { return };
    for function in (0..table.function_count()).filter_map(|index| table.function(index)).take(2000) {
        let _ = (function.name(), function.is_assembly(), function.is_outermost(), function.wrapped());
        let address = function.range.start + (function.range.end.0 - function.range.start.0) / 2;
        let _ = (function.frame_size(address), function.may_be_preempted_at(address), table.function_at(address));
        drop(function.lines_at(address));
    }
}

/// An entry of the plan cache, behind its checksum and its header.
pub fn cached_plan(input: &[u8]) {
    for function in postcard::from_bytes::<ModulePlan>(input).into_iter().flat_map(|plan| plan.functions) {
        drop((function.name(""), function.footprint(), function.plan.as_ref().map(|plan| plan.originals().count())));
    }
}
