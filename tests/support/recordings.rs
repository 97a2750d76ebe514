//! Reads all the events of a recording, and copies one as if it came from another host.

use std::fs::File;
use std::path::Path;

use slowcall_format::{Catalog, ClockPoint, Context, Event, Recording, ThreadName, Writer};

/// `edit` may change the start, the names and the summary. The copy's wall clock is `skew` ahead.
pub fn rewrite(from: &Path, to: &Path, skew: i64, edit: impl FnOnce(&mut Recording)) {
    let mut recording = Recording::open(from).unwrap();
    let timeline = recording.timeline();
    let point = |time_ns| ClockPoint { ticks: 0, time_ns, unix_ns: timeline.unix_ns(time_ns).unwrap() + skew };
    let clock = vec![point(recording.start.time_ns)];
    edit(&mut recording);

    let mut writer = Writer::new(File::create(to).unwrap(), &recording.start).unwrap();
    let catalog = Catalog {
        modules: recording.modules.values().cloned().collect(),
        functions: recording.functions.values().cloned().collect(),
        frame_symbols: recording.frame_symbols.values().cloned().collect(),
    };
    writer.catalog(&catalog).unwrap();
    let threads = timeline.threads.iter().map(|(&id, name)| ThreadName { id, name: name.clone() }).collect();
    writer.context(&Context { threads, clock, pauses: timeline.pauses.clone(), ..Context::default() }).unwrap();
    for chunk in 0..timeline.event_chunks() {
        recording.read_events(&timeline, chunk, |_| true).iter().for_each(|event| writer.push_event(event));
        writer.flush_calls().unwrap();
    }
    for chunk in 0..timeline.call_chunks() {
        let mut calls = Vec::new();
        recording.read_calls(&timeline, chunk, &mut calls);
        calls.iter().for_each(|call| writer.push(call));
        writer.flush_calls().unwrap();
    }
    writer.summary(&recording.summary).unwrap();
    writer.finish().unwrap();
}

pub fn events(recording: &Recording) -> Vec<Event> {
    let timeline = recording.timeline();
    (0..timeline.event_chunks()).flat_map(|chunk| recording.read_events(&timeline, chunk, |_| true)).collect()
}
