//! How each tracer runs a program, proves that it recorded the calls, and reads them back.

use crate::support::{Work, int};

#[derive(Clone, Copy, PartialEq)]
pub enum Tool {
    Untraced,
    Slowcall,
    Light,
    Histograms,
    EveryCall,
    XRay,
    Uftrace,
    Lttng,
    Bpftrace,
    Perf,
}

pub struct Program {
    /// In the work folder. One that can be rebuilt is there as NAME-plain, NAME-xray and NAME-lttng.
    pub name: &'static str,
    pub arguments: String,
    /// The one whose calls it counts, and the only one that bpftrace times.
    pub function: &'static str,
    /// Runs beside it, and prints the result in its place.
    pub driver: String,
}

impl Tool {
    pub const TRACERS: [Self; 9] = [
        Self::Slowcall,
        Self::Light,
        Self::Histograms,
        Self::EveryCall,
        Self::XRay,
        Self::Uftrace,
        Self::Lttng,
        Self::Bpftrace,
        Self::Perf,
    ];

    pub fn name(self) -> &'static str {
        let names = [
            "untraced",
            "slowcall, default budget",
            "slowcall, light probe",
            "slowcall, `--budget off`",
            "slowcall, every call kept",
            "XRay FDR",
            "uftrace",
            "LTTng-UST",
            "bpftrace, one function",
            "perf, 1,000 samples a second",
        ];
        names[self as usize]
    }

    /// Whether it is meant to cost a few percent.
    pub fn is_cheap(self) -> bool {
        matches!(self, Self::Slowcall | Self::Perf)
    }

    /// None if the tool needs a build that there isn't.
    fn binary(self, work: &Work, program: &Program) -> Option<String> {
        let way = match self {
            // With sleds uftrace is at its fastest, but it crashes SQLite.
            Self::Uftrace if program.name == "sqlite" => "lttng",
            Self::XRay | Self::Uftrace => "xray",
            Self::Lttng => "lttng",
            _ => "plain",
        };
        let unmodified = (!matches!(self, Self::XRay | Self::Lttng)).then(|| program.name.into());
        [format!("{}-{way}", program.name)].into_iter().chain(unmodified).find(|name| work.path(name).exists())
    }

    /// Leaves its recording in `trace`. Returns what was printed, with a line that has `wall_ms`.
    pub fn run(self, work: &Work, program: &Program) -> Option<String> {
        let (binary, Program { arguments, function, driver, .. }) = (self.binary(work, program)?, program);
        let (command, record) = (format!("./{binary} {arguments}"), "slowcall record -o trace");
        let line = match self {
            Self::Untraced => command,
            Self::Slowcall => format!("{record} -- {command}"),
            Self::Light => format!("{record} --budget off --timing light -- {command}"),
            Self::Histograms => format!("{record} --budget off -- {command}"),
            Self::EveryCall => format!("{record} --budget off --min-duration 0 --buffer-size 256MiB -- {command}"),
            Self::XRay => {
                // Each thread needs a buffer, but `llvm-xray account` gets many of them out of order.
                let buffers = if program.name == "threads" { 2048 } else { 2 };
                format!("mkdir trace; XRAY_BUFFERS={buffers} XRAY_OPTIONS=xray_logfile_base=trace/ {command}")
            }
            Self::Uftrace => {
                let patching = if binary.ends_with("-lttng") { "" } else { "-P ." };
                format!("uftrace record -d trace {patching} --no-libcall --no-event {command}")
            }
            Self::Lttng => format!("LD_PRELOAD=liblttng-ust-cyg-profile-fast.so.1 {command}"),
            Self::Bpftrace => format!(
                "bpftrace -c '{command}' -e 'uprobe:./{binary}:{function} /pid == cpid/ {{ @began[tid] = nsecs; }}
                 uretprobe:./{binary}:{function} /@began[tid]/ {{ @ns = hist(nsecs - @began[tid]); @calls = count(); delete(@began[tid]); }}' | tee trace"
            ),
            Self::Perf => format!("perf record -q -N -o trace -e cpu-clock -F 1000 --call-graph dwarf -- {command}"),
        };
        let timed = format!(
            "{driver} & began=$(date +%s%N); {line}; echo \"{{\\\"wall_ms\\\": $(( ($(date +%s%N) - began) / 1000 ))e-3}}\"; wait $!"
        );
        if self != Self::Lttng {
            return Some(work.ok(&format!("set -e; rm -rf trace; {timed}")));
        }
        // A daemon of its own, which ends with the namespace.
        let session = format!(
            "set -e; rm -rf trace; mount -t tmpfs none /run; mount -t tmpfs none /dev/shm; export LTTNG_HOME=$PWD
            lttng-sessiond --no-kernel --daemonize; lttng create --snapshot -o $PWD/trace
            lttng enable-channel -u --subbuf-size 32M --num-subbuf 8 calls; lttng enable-event -u -c calls 'lttng_ust_cyg_profile_fast:*'
            lttng start; {timed}; lttng snapshot record"
        );
        work.write("session", session);
        Some(work.ok("unshare --mount --net --pid --fork --mount-proc bash session"))
    }

    /// The command that goes through every recorded call. For slowcall that is not `report`, which needs none of them.
    pub fn reader(self, work: &Work, program: &Program) -> Option<String> {
        Some(match self {
            Self::EveryCall => "slowcall export --format folded trace -o -".into(),
            Self::XRay => {
                format!("llvm-xray-19 account -k -d --format=csv --instr_map={} trace/*", self.binary(work, program)?)
            }
            Self::Uftrace => "uftrace report -d trace -f call".into(),
            Self::Lttng => "babeltrace2 trace -c sink.utils.counter -p step=+0".into(),
            _ => return None,
        })
    }

    /// Checks that the recording has at least these calls of the program's function. Returns those of all functions, if it
    /// has them one by one.
    pub fn check(self, work: &Work, program: &Program, expected: u64) -> Option<u64> {
        let read = || work.ok(&format!("{} 2>/dev/null", self.reader(work, program).unwrap()));
        // The calls of the function and of all, from rows that begin with a count and end with a name.
        let counts = |table: String| {
            let row = |line: &str| {
                let fields = Vec::from_iter(line.split_whitespace());
                Some((fields.first()?.parse::<u64>().ok()?, *fields.last()? == program.function))
            };
            let rows = Vec::from_iter(table.lines().filter_map(row));
            (rows.iter().filter(|row| row.1).map(|row| row.0).sum(), Some(rows.iter().map(|row| row.0).sum()))
        };
        let (found, all): (u64, _) = match self {
            Self::Untraced => return None,
            Self::Slowcall | Self::Light | Self::Histograms | Self::EveryCall => {
                let report = crate::support::Report(work.json("report trace"));
                let all = report.rows().iter().map(|row| int(&row["calls"]) as u64).sum::<u64>();
                assert!(self != Self::EveryCall || report.0["lost_calls"] == 0, "slowcall lost calls");
                let is_retired = self == Self::Slowcall && report.row(program.function)["retired"] == true;
                (
                    if is_retired { expected } else { report.count(program.function) },
                    (self == Self::EveryCall).then_some(all),
                )
            }
            Self::XRay => {
                let binary = self.binary(work, program)?;
                let id = work.ok(&format!(
                    "llvm-xray-19 extract -s {binary} | sed -n 's/.* id: \\([0-9]*\\),.*function-enter.*name: {},.*/\\1/p'",
                    program.function
                ));
                let entries =
                    "/Function Enter/ { n[$3]++ } END { for (id in n) print n[id], (id == wanted ? name : id) }";
                let awk = format!("awk -v wanted='#{}' -v name={} '{entries}'", id.trim(), program.function);
                counts(work.ok(&format!("llvm-xray-19 fdr-dump trace/* | {awk}")))
            }
            Self::Uftrace => counts(read()),
            Self::Lttng => {
                // Its rings overwrite, and its events have no names. If the first is there, all are.
                let main =
                    work.ok(&format!("nm {} | sed -n 's/^0*\\(.*\\) T main$/\\1/p'", self.binary(work, program)?));
                assert!(
                    work.ok("babeltrace2 trace | head -1 || true").contains(&main.trim().to_uppercase()),
                    "LTTng lost calls"
                );
                let events: u64 = read().split_whitespace().next()?.parse().unwrap();
                (events / 2, Some(events / 2))
            }
            Self::Bpftrace => (work.ok("sed -n 's/^@calls: //p' trace").trim().parse().unwrap_or(0), None),
            Self::Perf => {
                assert!(
                    work.ok("perf script -i trace -G -F tid | wc -l").trim() != "0" || expected == 0,
                    "perf took no sample"
                );
                return None;
            }
        };
        assert!(found >= expected, "{} has {found} of {expected} calls of {}", self.name(), program.function);
        all
    }
}
