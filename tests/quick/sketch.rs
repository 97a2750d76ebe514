//! Makes up small recordings of several threads. Times are in microseconds.

use std::collections::BTreeMap;

use serde_json::Value;
use slowcall_format::base::units::Nanos;
use slowcall_format::base::wait::WaitKind;
use slowcall_format::*;

use crate::support::Work;

pub const MS: u64 = 1000;
pub const MAIN: ThreadId = ThreadId { pid: 40, tid: 40 };
pub const CHILD: ThreadId = ThreadId { pid: 50, tid: 50 };
pub const BPF: Coverage = Coverage { switches: true, period: Nanos(0), sees_kernel: true };
pub const PERF: Coverage = Coverage { sees_kernel: false, ..BPF };

pub fn micros(time: u64) -> Nanos {
    Nanos(time * 1000)
}

pub fn worker(number: u32) -> ThreadId {
    ThreadId { tid: MAIN.tid + 100 + number, ..MAIN }
}

#[derive(Default)]
pub struct Sketch {
    pub start: Start,
    pub summary: Summary,
    /// Of the whole time.
    pub coverage: Option<Coverage>,
    pub clock: Vec<ClockPoint>,
    /// Of every function.
    pub has_gaps: bool,
    /// What the recording calls each function, in place of its name in the sketch.
    pub rename: Option<fn(&str) -> Option<String>>,
    names: Vec<&'static str>,
    frame_symbols: Vec<FrameSymbol>,
    calls: Vec<Call>,
    events: Vec<Event>,
    pauses: Vec<Pause>,
}

impl Sketch {
    pub fn new(coverage: Option<Coverage>) -> Self {
        Self { coverage, ..Self::default() }
    }

    /// A call of each function of `path` within the one before, all of about the same time.
    pub fn call(&mut self, thread: ThreadId, path: &[&'static str], start: u64, duration: u64) {
        path.iter().zip(1..).for_each(|(name, depth)| self.call_at_depth(thread, depth, name, start, duration));
    }

    pub fn call_at_depth(&mut self, thread: ThreadId, depth: u64, name: &'static str, start: u64, duration: u64) {
        if !self.names.contains(&name) {
            self.names.push(name);
        }
        let function = FunctionId(self.names.iter().position(|&other| other == name).unwrap() as u32);
        let (start, duration) = (micros(start) + Nanos(depth), micros(duration) - Nanos(2 * depth));
        self.calls.push(Call { thread, function, start, duration, depth: depth as u32, end: CallEnd::Return });
    }

    /// Gives `name` a typical time of 10 µs, within the first millisecond.
    pub fn usual(&mut self, thread: ThreadId, name: &'static str) {
        (0..40).for_each(|turn| self.call(thread, &[name], 20 * turn, 10));
    }

    /// A stack of these functions of the kernel, the innermost first.
    pub fn kernel_stack(&mut self, names: &[&str]) -> Vec<StackFrame> {
        let frame = |name: &&str| {
            let frame = StackFrame { module: ModuleId::KERNEL, address: self.frame_symbols.len() as u64 };
            let name = Some(name.to_string());
            self.frame_symbols.push(FrameSymbol {
                frame,
                function: frame.address,
                name,
                lines: Vec::new(),
                spins: false,
                library: false,
            });
            frame
        };
        names.iter().map(frame).collect()
    }

    pub fn event(&mut self, thread: ThreadId, start: u64, duration: u64, kind: EventKind) {
        self.events.push(Event { thread, start: micros(start), duration: micros(duration), kind });
    }

    pub fn pause(&mut self, pid: u32, tid: Option<u32>, start: u64, duration: u64) {
        self.pauses.push(Pause { pid, tid, start_ns: micros(start), duration_ns: micros(duration) });
    }

    /// The recording so far, with its calls of `min_duration_ns` or more and no summary.
    pub fn unfinished(&mut self) -> Writer<Vec<u8>> {
        let functions = (0..).map(FunctionId).zip(&self.names).map(|(id, &name)| Function {
            id,
            module: ModuleId(0),
            address: 0x1000 * u64::from(id.0 + 1),
            name: self.rename.map_or(Some(name.into()), |rename| rename(name)),
            file: None,
            line: None,
            wait: match name {
                "wait4" | "recv" | "syscall" => Some(WaitKind::Event),
                "clock_nanosleep" => Some(WaitKind::Timer),
                "epoll_wait" | "poll" => Some(WaitKind::Poll),
                "futex" => Some(WaitKind::Lock),
                "fsync" => Some(WaitKind::Io),
                _ => None,
            },
            skipped: None,
            span: false,
        });
        let module = Module {
            id: ModuleId(0),
            name: "server".into(),
            path: "/server".into(),
            build_id: String::new(),
            origin: Origin::Native,
        };
        let mut writer = Writer::new(Vec::new(), &self.start).unwrap();
        writer
            .catalog(&Catalog {
                modules: vec![module],
                functions: functions.collect(),
                frame_symbols: self.frame_symbols.clone(),
            })
            .unwrap();
        let threads = self.calls.iter().map(|call| ThreadName { id: call.thread, name: "worker".into() }).collect();
        writer
            .context(&Context { threads, clock: self.clock.clone(), pauses: self.pauses.clone(), ..Context::default() })
            .unwrap();
        self.calls.sort_by_key(Call::ended);
        self.calls.iter().filter(|call| call.duration >= self.start.min_duration_ns).for_each(|call| writer.push(call));
        self.events.iter().for_each(|event| writer.push_event(event));
        if let Some(coverage) = self.coverage {
            let (start, duration) = (Nanos(0), micros(100_000 * MS));
            writer.push_event(&Event {
                thread: ThreadId::default(),
                start,
                duration,
                kind: EventKind::Covered(coverage),
            });
        }
        writer.flush_calls().unwrap();
        writer
    }

    pub fn bytes(&mut self) -> Vec<u8> {
        let (mut writer, mut stats) = (self.unfinished(), BTreeMap::<_, CallStats>::new());
        self.calls.iter().for_each(|call| stats.entry(call.function).or_default().add(call.duration));
        stats.values_mut().for_each(|function_stats| function_stats.has_gaps = self.has_gaps);
        let time_ns = self.calls.last().map(Call::ended).unwrap_or_default();
        writer.summary(&Summary { functions: stats.into_iter().collect(), time_ns, ..self.summary.clone() }).unwrap();
        writer.finish().unwrap()
    }

    /// A folder in which it is `slowcall.data`.
    pub fn saved(&mut self) -> Work {
        let work = Work::new();
        work.write("slowcall.data", self.bytes());
        work
    }

    pub fn stalls(&mut self) -> Vec<Value> {
        self.saved().json("explain")["stalls"].as_array().unwrap().clone()
    }
}
