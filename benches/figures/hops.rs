//! Requests through several services: how many are joined, how long that takes, and what restarts leave behind. They need root.

use std::time::{Duration, Instant};

use crate::support::services::chain::{Chain, INCIDENTS, JoinScore};
use crate::support::{ServiceGroup, WITHOUT_BPF, Work, await_patch, descriptor_count, kilobytes};

/// Prints the score, and returns how long the joining took.
fn join(setting: &str, has_nat: bool, prefix: &str, has_skew: bool, each: u32) -> Duration {
    let work = Work::alone();
    let chain = Chain::start(&work, has_nat);
    chain.record(prefix, ["--request-text"; 3], || chain.send_slow_requests(each));
    if has_skew {
        chain.shift_wall_clocks();
    }
    let (mut stalls, began) = (chain.slow_requests(), Instant::now());
    chain.follower().follow(&mut stalls);
    let took = began.elapsed();
    println!("  {setting}: of {}, {:?}, in {took:.2?}", stalls.len(), JoinScore::of(&stalls));
    took
}

pub fn joins() {
    let usual = join("BPF, NAT and shifted clocks", true, "", true, 100);
    let large = join("the same, ten times as long", true, "", true, 1000);
    println!("  ten times the recordings take {:.1} times as long", large.div_duration_f64(usual));
    join("no BPF, shifted clocks", false, WITHOUT_BPF, true, 100);
    join("no BPF", false, WITHOUT_BPF, false, 100);
}

pub fn score() {
    let work = Work::alone();
    let chain = Chain::start(&work, true);
    let faults = Vec::from_iter(INCIDENTS.into_iter().filter_map(|incident| chain.grade(incident).err()));
    faults.iter().for_each(|fault| println!("  {fault}"));
    println!("  {} of {} first answers are right", INCIDENTS.len() - faults.len(), INCIDENTS.len());
}

pub fn restarts() {
    let (group, work) = (ServiceGroup::new("restarts"), Work::alone());
    let options = format!("--cgroup {} --when 'request > 1h' -o flight", group.0.display());
    let recorder = work.workload("server").start(&format!("slowcall record {options} 2>log"));
    for restart in 1..=1000 {
        let mut server = work.serve(&group.inside("./server"));
        await_patch(server.pid());
        server.ask();
        assert_eq!(server.finish(), (0, "wrong 0".into()));
        group.remove();
        if [100, 1000].contains(&restart) {
            std::thread::sleep(Duration::from_secs(1));
            let (memory, descriptors) = (kilobytes(recorder.pid(), "RssAnon"), descriptor_count(recorder.pid()));
            println!("  after {restart} restarts: {memory} KiB, and {descriptors} descriptors");
        }
    }
}
