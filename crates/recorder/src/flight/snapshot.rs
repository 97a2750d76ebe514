//! Makes a snapshot: a whole recording of what the rings, the shadow stacks and the history hold. The program runs on
//! meanwhile.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::io;
use std::time::Duration;

use slowcall_format::base::interval::Interval;
use slowcall_format::base::text::counted;
use slowcall_format::base::units::{Bytes, Nanos};
use slowcall_format::{Call, CallEnd, Outlier, SnapshotInfo, SnapshotReason, Start, ThreadId};
use slowcall_instrument::abi::geometry::MAX_RING_BYTES;
use slowcall_instrument::abi::layout::record;
use tracing::debug;

use crate::output::slow_exchanges::is_slow_exchange;
use crate::output::writer::RecordingWriter;
use crate::tracer::Tracer;

/// How long a snapshot waits for source lines that aren't known yet.
const LINES_TIMEOUT: Duration = Duration::from_millis(30);

pub struct SnapshotRequest {
    pub reason: SnapshotReason,
    /// The snapshot is to have the calls that ended from this time on.
    pub since: Nanos,
    /// The calls that fired rules, the slowest first. The rings may have lost them by now.
    pub outliers: Vec<Call>,
    /// The rule that the first outlier fired.
    pub rule: String,
}

impl SnapshotRequest {
    /// A request without outliers.
    pub fn plain(reason: SnapshotReason, since: Nanos) -> Self {
        Self { reason, since, outliers: Vec::new(), rule: String::new() }
    }
}

pub struct Snapshot {
    /// The recording, encoded.
    pub bytes: Vec<u8>,
    pub flight: SnapshotInfo,
    /// When the snapshot was taken.
    pub unix_ns: i64,
}

#[derive(Default)]
struct RecentCalls {
    calls: Vec<Call>,
    /// The time from which no call is missing. None if none is missing at all.
    complete_from: Option<Nanos>,
}

pub fn take(tracer: &mut Tracer, request: &SnapshotRequest) -> io::Result<Snapshot> {
    let (began, has_calls) = (Nanos::now(), request.reason != SnapshotReason::Summary);
    // A thread that has died must not pass for one whose calls are still running.
    tracer.reap_threads();
    let clock_point = tracer.clock.adjust();
    let (since, now) = (request.since.max(tracer.output.start().time_ns), tracer.clock.time(tracer.clock.now()));
    let wanted = Interval::new(since, now);
    let RecentCalls { calls, complete_from } =
        if has_calls { recent_calls(tracer, wanted, &request.outliers) } else { RecentCalls::default() };
    let mut latest_events = tracer.catch_up_events();
    for image in tracer.targets.images_mut().iter_mut().filter(|image| has_calls && image.custom.has_actions()) {
        latest_events.extend(image.decoder(&tracer.clock).running_captures(&tracer.registry, now));
        latest_events.extend(image.recent_messages(&tracer.clock, &tracer.registry, since));
    }
    let flight = describe(tracer, request, wanted, complete_from);
    let summary = tracer.summary();

    let Tracer { output, registry, .. } = tracer;
    let mut writer =
        RecordingWriter::new(Vec::new(), &Start { flight: Some(flight.clone()), ..output.start().clone() })?;
    if let Some(history) = output.history() {
        let events: Vec<_> = match has_calls {
            true => history.events_since(since).chain(&latest_events).collect(),
            // The latest exchange of an idle connection is not known to be over.
            false => history.slow_exchanges().chain(latest_events.iter().filter(|it| is_slow_exchange(it))).collect(),
        };
        events.iter().for_each(|event| writer.push_event(registry, event));
        let threads = calls.iter().map(|call| call.thread).chain(events.iter().map(|event| event.thread));
        // A process is named by its first thread.
        let threads =
            HashSet::<_>::from_iter(threads.flat_map(|thread| [thread, ThreadId { tid: thread.pid, ..thread }]));
        writer.context = history.context_since(since, &latest_events, |thread| threads.contains(&thread));
        history.skips.iter().for_each(|(&function, &skip)| writer.skip(registry, function, skip));
    }
    writer.context.clock.push(clock_point);
    calls.iter().for_each(|call| writer.push(registry, call));
    writer.summary(registry, &summary);
    let bytes = writer.finish(registry, output.symbolizer(), LINES_TIMEOUT)?;
    debug!(
        "took a snapshot ({:?}) in {}: {} of the last {}, in {}",
        request.reason,
        Nanos::now() - began,
        counted(calls.len() as u64, "call"),
        wanted.duration(),
        Bytes(bytes.len() as u64)
    );
    Ok(Snapshot { bytes, flight, unix_ns: clock_point.unix_ns })
}

/// The snapshot's header: its reason, the time that it covers, and how large the rings would have had to be.
fn describe(
    tracer: &Tracer,
    request: &SnapshotRequest,
    wanted: Interval,
    complete_from: Option<Nanos>,
) -> SnapshotInfo {
    let ring_records = tracer.targets.images().iter().map(|image| image.shared.layout.ring_records).max();
    let ring_bytes = ring_records.unwrap_or(1) * record::SIZE;
    let needed_ring_bytes = |complete_from: Nanos| {
        let scaled = ring_bytes as f64 * wanted.duration().0 as f64 / (wanted.end - complete_from).0.max(1) as f64;
        (scaled.min(1e18) as u64).max(2 * ring_bytes).next_power_of_two()
    };
    SnapshotInfo {
        reason: request.reason,
        taken_ns: wanted.end,
        wanted_from_ns: wanted.start,
        complete_from_ns: complete_from.unwrap_or(wanted.start),
        needed_ring_bytes: complete_from.map(needed_ring_bytes),
        outlier: request.outliers.first().map(|call| Outlier {
            rule: request.rule.clone(),
            function: Some(call.function).filter(|function| function.is_real()),
            thread: call.thread,
            start_ns: call.start,
            duration_ns: call.duration,
        }),
    }
}

/// The calls that were running during `wanted`, as they were at its end.
fn recent_calls(tracer: &mut Tracer, wanted: Interval, outliers: &[Call]) -> RecentCalls {
    let (Interval { start: since, end: now }, clock) = (wanted, &tracer.clock);
    let images = tracer.targets.images_mut();
    // The shadow stacks come first, so that a call which ends meanwhile is found in a ring.
    let mut calls: Vec<Call> =
        images.iter_mut().flat_map(|image| image.decoder(clock).running_calls(now, |_| true)).collect();
    let mut complete_from =
        images.iter_mut().filter_map(|image| image.decoder(clock).add_recent_calls(since, &mut calls)).max();
    if let Some(history) = tracer.output.history() {
        calls.extend(history.calls_since(since));
        complete_from = complete_from.max(Some(history.evicted_until).filter(|&time| time > since));
    }
    calls.extend(outliers.iter().filter(|call| call.end != CallEnd::Open && call.function.is_real()));

    calls.retain(|call| call.start <= now);
    for call in calls.iter_mut().filter(|call| call.ended() > now) {
        (call.duration, call.end) = (now - call.start, CallEnd::Open);
    }
    // A call that was found both open and ended counts as ended.
    let open = || calls.iter().filter(|call| call.end == CallEnd::Open);
    let was_open: HashSet<_> = open().map(Call::key).collect();
    let earliest = open().map(|call| call.start).min().unwrap_or(now);
    let late = calls.iter().filter(|call| call.end != CallEnd::Open && call.start >= earliest);
    let has_ended: HashSet<_> = late.map(Call::key).filter(|key| was_open.contains(key)).collect();
    calls.retain(|call| call.end != CallEnd::Open || !has_ended.contains(&call.key()));
    calls.sort_by_key(|call| (call.ended(), call.thread, Reverse(call.depth), call.start));
    calls.dedup();
    RecentCalls { calls, complete_from }
}

/// A message for the user if the rings did not reach back as far as a snapshot wanted.
pub fn shortfall(flight: &SnapshotInfo) -> Option<String> {
    let remedy = match flight.needed_ring_bytes? {
        bytes @ ..=MAX_RING_BYTES => format!("--buffer-size {} would hold it all", Bytes(bytes).exact()),
        _ => "no ring could hold it all, so raise --min-duration".into(),
    };
    let (held, wanted) = (flight.taken_ns - flight.complete_from_ns, flight.taken_ns - flight.wanted_from_ns);
    Some(format!("the rings held only the last {held} of {wanted}; {remedy}"))
}
