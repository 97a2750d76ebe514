//! The explainer on simulated programs, whose truth is known.

mod choosing;
mod lookalikes;
mod server;
mod tasks;
mod zooms;

use serde_json::Value;

use crate::support::{chief_part, int, list, path_of};
use server::Incident::*;
use server::{COMPACTOR, DATABASE, DELAY, Incident, NEIGHBOUR, Scenario, Simulation};

/// An event loop, a pool and many threads, each with and without sockets.
fn scenarios(incident: Incident) -> impl Iterator<Item = Scenario> {
    let shapes = [1, 8, 200].into_iter().flat_map(|threads| [(threads, true), (threads, false)]);
    shapes.zip(1..).map(move |((threads, has_sockets), seed)| Scenario { seed, threads, has_sockets, incident })
}

/// The chief part, and each thread that it leads to.
fn chain(stall: &Value) -> Vec<&Value> {
    std::iter::successors(Some(chief_part(stall)), |part| Some(&part["other"]).filter(|other| !other.is_null()))
        .collect()
}

/// Holds each scenario's first stall to the truth, and then hands it to `check`.
fn first_stalls(incident: Incident, check: impl Fn(Scenario, &Value) -> bool) {
    for scenario in scenarios(incident) {
        let Simulation { mut sketch, latencies, .. } = Simulation::run(scenario);
        let stalls = sketch.stalls();
        let stall = stalls.first().unwrap_or_else(|| panic!("{scenario:?} has no stall"));
        let (duration, slowest) = (int(&stall["duration_ns"]), *latencies.iter().max().unwrap() as i64 * 1000);
        assert!((slowest / 4 * 3..=slowest).contains(&duration), "{scenario:?}: {slowest} {stall}");
        assert_eq!(list(&stall["causes"]).iter().map(|part| int(&part["ns"])).sum::<i64>(), duration);
        assert!(check(scenario, stall), "{scenario:?}: {stall}");
        assert!(stalls.len() == 1 && stall["count"] == 1, "{scenario:?}: {}", sketch.saved().ok("slowcall explain"));
        if scenario.has_sockets {
            let others_over = |limit: u64| latencies.iter().filter(|&&latency| latency > limit).count() as i64 - 1;
            assert!(
                (others_over(DELAY / 20)..=others_over(1000)).contains(&int(&stall["victims"])),
                "{scenario:?}: {stall}"
            );
        }
    }
}

#[test]
fn a_healthy_server_has_no_stall_however_long_it_is_idle() {
    for scenario in scenarios(QuietGap) {
        let work = Simulation::run(scenario).sketch.saved();
        let shown = work.ok("slowcall explain");
        assert!(list(&work.json("explain")["stalls"]).is_empty(), "{scenario:?}: {shown}");
        assert!(!scenario.has_sockets || shown.lines().count() == 1, "{shown}");
    }
}

#[test]
fn a_long_computation_heads_the_requests_that_were_queued_behind_it() {
    first_stalls(Computation, |_, stall| {
        chief_part(stall)["cause"] == "cpu" && path_of(chief_part(stall)).ends_with(&["parse", "inflate"])
    });
}

#[test]
fn a_database_that_is_late_once_is_named() {
    first_stalls(LatePeer, |_, stall| {
        chief_part(stall)["cause"] == "network" && chief_part(stall)["resource"] == DATABASE
    });
}

#[test]
fn a_wait_for_a_lock_leads_to_the_holder_and_its_disk() {
    first_stalls(BackgroundHolder, |_, stall| {
        let [waiter, holder] = chain(stall)[..] else { return false };
        waiter["cause"] == "lock" && holder["tid"] == COMPACTOR.tid && holder["cause"] == "disk"
    });
}

#[test]
fn a_wait_for_a_cpu_names_who_had_it() {
    first_stalls(Preemption, |_, stall| {
        chief_part(stall)["cause"] == "preempted" && chief_part(stall)["other"]["pid"] == NEIGHBOUR.pid
    });
}

#[test]
fn a_convoy_shows_each_holder() {
    for scenario in scenarios(Convoy).filter(|scenario| scenario.threads > 1) {
        let mut sketch = Simulation::run(scenario).sketch;
        let stalls = sketch.stalls();
        let part = chief_part(&stalls[0]);
        let holders = Vec::from_iter(part["others"].as_array().into_iter().flatten().chain([&part["other"]]));
        assert!(stalls.len() == 1 && holders.len() >= 3, "{scenario:?}: {}", sketch.saved().ok("slowcall explain"));
        assert!(holders.iter().all(|holder| path_of(holder).ends_with(&["rehash"])), "{scenario:?}: {part}");
    }
}

#[test]
fn a_period_of_moderately_slow_requests_is_one_stall() {
    for scenario in scenarios(SlowPeriod) {
        let stalls = Simulation::run(scenario).sketch.stalls();
        let stall = stalls.first().unwrap_or_else(|| panic!("{scenario:?} has no stall"));
        let count = stall["period"]["count"].as_i64().unwrap_or_default();
        assert!((450..=650).contains(&count) && chief_part(stall)["resource"] == DATABASE, "{scenario:?}: {stall}");
    }
}

#[test]
fn stripping_or_renaming_every_function_changes_no_stall_and_no_duration() {
    let renamings: [fn(&str) -> Option<String>; 2] =
        [|_| None, |name| Some(format!("lock_wait_recv_idle_{}", String::from_iter(name.chars().rev())))];
    let figures = |stalls: Vec<Value>| {
        let keys = ["tid", "start_ns", "duration_ns", "count", "victims", "period"];
        Vec::from_iter(stalls.iter().map(|stall| keys.map(|key| stall[key].clone())))
    };
    for incident in [QuietGap, Computation, LatePeer, BackgroundHolder, Convoy, Preemption, SlowPeriod] {
        for scenario in scenarios(incident).filter(|scenario| scenario.threads <= 8) {
            let mut sketch = Simulation::run(scenario).sketch;
            let named = figures(sketch.stalls());
            for rename in renamings {
                sketch.rename = Some(rename);
                assert_eq!(figures(sketch.stalls()), named, "{scenario:?}");
            }
        }
    }
}
