//! Reports the time for which a cgroup's CPU quota throttled the traced processes, under cgroup v1 and v2.
//!
//! Each cgroup with a quota has a `cpu.stat` that counts the time lost to that quota alone, so all those above a
//! process are polled. From inside a container, the cgroups above its own are hidden. Since Linux 6.6, `cpu.stat.local`
//! counts the time lost to any quota, so a rise in it that no visible `cpu.stat` shares is due to a hidden cgroup.
//!
//! ```text
//!  hidden    pod            quota     reported as "above /shop", if only cpu.stat.local rose
//!  ------------|-----------------
//!  visible     /shop        quota     reported as "/shop", if its cpu.stat rose
//!              /shop/web              cpu.stat.local: the time lost to either quota
//! ```

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use slowcall_format::base::interval::Interval;
use slowcall_format::base::log::LogError;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Event, EventKind, ThreadId};

use super::shortfall::Shortfall;
use crate::sys::cgroup::CgroupChain;
use crate::sys::procfs;

/// A container's mounts can still be changing, so hidden cgroups are looked for again after this long.
const HIDDEN_RETRY_INTERVAL: Nanos = Nanos(1_000_000_000);

/// One reading of a counter of throttled time.
#[derive(Clone, Copy)]
struct ThrottleReading {
    time: Nanos,
    throttled: Nanos,
    /// Whether the counter had risen since the reading before.
    has_risen: bool,
    is_first: bool,
}

/// A `cpu.stat` or `cpu.stat.local` file that is polled.
struct ThrottleCounter {
    /// The cgroup's name in events.
    name: String,
    /// The traced processes that the quota applies to.
    pids: Vec<u32>,
    last: ThrottleReading,
    /// For a `cpu.stat.local`, the `cpu.stat` files whose throttled time it also counts.
    includes: Vec<PathBuf>,
}

struct CachedLineage {
    lineage: CgroupChain,
    found_at: Nanos,
}

impl CachedLineage {
    fn is_fresh(&self) -> bool {
        self.lineage.groups.first().is_none_or(|own| own.folder.exists())
            && (self.lineage.is_complete || Nanos::now() - self.found_at < HIDDEN_RETRY_INTERVAL)
    }
}

#[derive(Default)]
pub struct Quotas {
    /// By the text of a process's `cgroup` file.
    lineages: HashMap<String, CachedLineage>,
    /// By the path of the counter's file.
    counters: BTreeMap<PathBuf, ThrottleCounter>,
    shortfall: Option<Shortfall>,
}

/// A cgroup without the CPU controller has neither file, and so no quota.
fn has_quota(folder: &Path) -> bool {
    let limit = procfs::text(folder.join("cpu.max")).or_else(|_| procfs::text(folder.join("cpu.cfs_quota_us")));
    limit.is_ok_and(|limit| limit.starts_with(|first: char| first.is_ascii_digit()))
}

fn time_throttled(file: &Path) -> Option<Nanos> {
    let text = procfs::text(file).or_trace(format_args!("read {}", file.display()))?;
    text.lines().find_map(|line| match line.split_once(' ')? {
        ("throttled_time", nanos) => nanos.parse().ok().map(Nanos),
        ("throttled_usec", micros) => micros.parse().ok().map(|micros: u64| Nanos(micros.saturating_mul(1000))),
        _ => None,
    })
}

/// The `cpu.stat.local` that stands in for the hidden cgroups, if any are hidden. Under cgroup v2, that file is empty
/// in a cgroup without the CPU controller, whose threads count towards the nearest ancestor that has the controller.
fn local_stat_file(lineage: &CgroupChain) -> Option<PathBuf> {
    let mut files = lineage.groups.iter().map(|group| group.folder.join("cpu.stat.local"));
    files.find(|file| !lineage.is_complete && time_throttled(file).is_some())
}

impl Quotas {
    /// Some if a hidden cgroup could throttle a process unnoticed.
    pub fn shortfall(&self) -> Option<&Shortfall> {
        self.shortfall.as_ref()
    }

    /// Looks up which cgroups the processes are in now, and polls only the counters of those from now on.
    pub fn update_cgroups(&mut self, pids: impl Iterator<Item = u32>) {
        let mut members: HashMap<String, Vec<u32>> = HashMap::new();
        for pid in pids {
            let membership = procfs::text(procfs::process_dir(pid).join("cgroup"));
            if let Some(membership) = membership.or_trace(format_args!("read the cgroups of process {pid}")) {
                members.entry(membership).or_default().push(pid);
            }
        }
        let mut old_lineages = std::mem::take(&mut self.lineages);
        let mut old_counters = std::mem::take(&mut self.counters);
        for (membership, pids) in members {
            let cached = old_lineages.remove(&membership).filter(CachedLineage::is_fresh);
            let Some(found) = cached.or_else(|| self.find_lineage(&pids)) else { continue };
            self.add_counters(&found.lineage, &pids, &mut old_counters);
            self.lineages.insert(membership, found);
        }
    }

    /// The lineage that these processes share. None if they have all ended.
    fn find_lineage(&mut self, pids: &[u32]) -> Option<CachedLineage> {
        pids.iter().find_map(|&pid| {
            let lineage = CgroupChain::of("cpu", &procfs::process_dir(pid));
            let sees_all_throttling = lineage.is_complete || local_stat_file(&lineage).is_some();
            procfs::has_memory(pid).then(|| {
                if !sees_all_throttling {
                    self.shortfall = Some(Shortfall::hidden_quota(!lineage.groups.is_empty()));
                }
                CachedLineage { lineage, found_at: Nanos::now() }
            })
        })
    }

    /// Adds the counters that apply to a lineage. A counter that is in `old` goes on from its last reading.
    fn add_counters(&mut self, lineage: &CgroupChain, pids: &[u32], old: &mut BTreeMap<PathBuf, ThrottleCounter>) {
        let mut add = |file: PathBuf, name: String, includes: Vec<PathBuf>| {
            let counter = self.counters.entry(file).or_insert_with_key(|file| {
                let first_reading = || ThrottleReading {
                    time: Nanos::now(),
                    throttled: time_throttled(file).unwrap_or_default(),
                    has_risen: false,
                    is_first: true,
                };
                let last = old.remove(file).map_or_else(first_reading, |old| old.last);
                ThrottleCounter { name, pids: Vec::new(), last, includes }
            });
            counter.pids.extend(pids);
        };
        // Beside a `cpu.stat.local`, even the cgroups without a quota are polled. Otherwise a quota that is set on one
        // of them later would pass for a hidden one.
        let local = local_stat_file(lineage);
        let mut stat_files = Vec::new();
        for group in lineage.groups.iter().filter(|group| local.is_some() || has_quota(&group.folder)) {
            let file = group.folder.join("cpu.stat");
            add(file.clone(), group.name.clone(), Vec::new());
            stat_files.push(file);
        }
        if let Some((file, top)) = local.zip(lineage.groups.last()) {
            add(file, format!("above {}", top.name), stat_files);
        }
    }

    fn counters_of(&self, pid: u32) -> impl Iterator<Item = &ThrottleCounter> {
        self.counters.values().filter(move |counter| counter.pids.contains(&pid))
    }

    /// Starts to poll the quota of a process that the scheduler has throttled before a lookup found one, as when the quota
    /// is new. The counter's first reading comes too late for that wait, so this returns its event, by the scheduler's time.
    fn catch_up(&mut self, events: &[Event]) -> Option<Event> {
        let is_new = |pid| self.counters_of(pid).all(|counter| counter.last.is_first);
        let (pid, end, lost) = events.iter().rev().find_map(|event| match &event.kind {
            EventKind::OffCpu(off) if off.is_throttled && is_new(event.thread.pid) => {
                Some((event.thread.pid, event.ended(), off.ready))
            }
            _ => None,
        })?;
        if self.counters_of(pid).next().is_none() {
            let found = self.find_lineage(&[pid])?;
            self.add_counters(&found.lineage, &[pid], &mut BTreeMap::new());
        }
        let [only] = Vec::from_iter(self.counters_of(pid))[..] else { return None };
        let (thread, kind) = (ThreadId { pid, tid: 0 }, EventKind::Throttle { lost, group: only.name.clone() });
        (only.last.time > end).then_some(Event { thread, start: end, duration: Nanos(0), kind })
    }

    /// Takes a round's events, and appends a `Throttle` event for each process and each counter that has risen since the
    /// last poll.
    pub fn poll(&mut self, events: &mut Vec<Event>) {
        struct Rise {
            file: PathBuf,
            interval: Interval,
            lost: Nanos,
        }
        // A quota that is known to be hidden is not searched for again each time that it strikes.
        if self.shortfall.is_none() {
            events.extend(self.catch_up(events));
        }
        // The counters rise when a quota is refilled, which can fall between two reads. So a `cpu.stat.local` is read
        // before the files that it includes, which then show the same rise in this poll or have shown it in the last.
        let (mut rises, mut recently_risen) = (Vec::new(), Vec::new());
        for is_local in [true, false] {
            let counters = self.counters.iter_mut().filter(|(_, counter)| counter.includes.is_empty() != is_local);
            for (file, counter) in counters {
                let Some(throttled) = time_throttled(file) else { continue };
                let (time, has_risen) = (Nanos::now(), throttled > counter.last.throttled);
                let before = std::mem::replace(
                    &mut counter.last,
                    ThrottleReading { time, throttled, has_risen, is_first: false },
                );
                if before.has_risen || has_risen {
                    recently_risen.push(file.clone());
                }
                if has_risen {
                    let (interval, lost) = (Interval::new(before.time, time), throttled - before.throttled);
                    rises.push(Rise { file: file.clone(), interval, lost });
                }
            }
        }
        for Rise { file, interval, lost } in rises {
            let counter = &self.counters[&file];
            let is_reported_by_another = counter.includes.iter().any(|other| recently_risen.contains(other));
            events.extend(counter.pids.iter().filter(|_| !is_reported_by_another).map(|&pid| Event {
                thread: ThreadId { pid, tid: 0 },
                start: interval.start,
                duration: interval.duration(),
                kind: EventKind::Throttle { lost, group: counter.name.clone() },
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::cgroup::Cgroup;

    /// Cgroup v2 as a container sees it: the mount starts at its own cgroup, which has a quota. So has the hidden
    /// pod above it.
    #[test]
    fn each_loss_is_reported_once_for_the_cgroup_whose_quota_it_was() {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| std::fs::write(root.path().join(name), text).unwrap();
        std::fs::create_dir_all(root.path().join("web")).unwrap();
        write("web/cpu.max", "max 100000\n");
        write("cpu.max", "20000 100000\n");
        let set = |own: u32, local: u32| {
            write("cpu.stat", &format!("usage_usec 9\nthrottled_usec {own}000\n"));
            write("web/cpu.stat.local", &format!("throttled_usec {local}000\n"));
        };
        set(1, 1);
        let groups = [("web", "/shop/web"), ("", "/shop")]
            .map(|(folder, name)| Cgroup { folder: root.path().join(folder), name: name.into() });
        let mut quotas = Quotas::default();
        quotas.add_counters(&CgroupChain { groups: groups.into(), is_complete: false }, &[7], &mut BTreeMap::new());

        let mut events = Vec::new();
        for (own, local) in [(81, 81), (81, 81), (91, 81), (91, 91), (91, 91), (91, 121), (91, 121)] {
            set(own, local);
            quotas.poll(&mut events);
        }
        let reported: Vec<_> = events.into_iter().map(|event| (event.thread.pid, event.kind)).collect();
        let loss = |millis: u64, group: &str| {
            (7, EventKind::Throttle { lost: Nanos(millis * 1_000_000), group: group.into() })
        };
        assert_eq!(reported, [loss(80, "/shop"), loss(10, "/shop"), loss(30, "above /shop")]);
    }

    #[test]
    fn a_wait_from_before_a_counters_first_reading_gets_its_cgroup_once() {
        let root = tempfile::tempdir().unwrap();
        std::fs::write(root.path().join("cpu.max"), "20000 100000\n").unwrap();
        std::fs::write(root.path().join("cpu.stat"), "throttled_usec 80\n").unwrap();
        let groups = vec![Cgroup { folder: root.path().into(), name: "/shop".into() }];
        let mut quotas = Quotas::default();
        quotas.add_counters(&CgroupChain { groups, is_complete: true }, &[7], &mut BTreeMap::new());

        let lost = Nanos(80_000);
        let kind = EventKind::OffCpu(slowcall_format::OffCpu { ready: lost, is_throttled: true, ..Default::default() });
        let mut events = vec![Event { thread: ThreadId { pid: 7, tid: 8 }, start: Nanos(1), duration: lost, kind }];
        (0..2).for_each(|_| quotas.poll(&mut events));
        let reported = Vec::from_iter(events[1..].iter().map(|event| (event.ended(), event.kind.clone())));
        assert_eq!(reported, [(events[0].ended(), EventKind::Throttle { lost, group: "/shop".into() })]);
    }
}
