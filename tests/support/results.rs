//! Reads slowcall's JSON.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Work;

#[track_caller]
pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

#[track_caller]
pub fn int(value: &Value) -> i64 {
    value.as_i64().unwrap_or_else(|| panic!("{value} is not an integer"))
}

impl Work {
    /// The hits and the spans of this name.
    pub fn events(&self, name: &str) -> Vec<Value> {
        self.calls_in("--events").0.into_iter().filter(|hit| hit["event"] == name).collect()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("slowcall {arguments} --json"))).unwrap()
    }

    /// The threads of a process, once they are as the test has set them up to be.
    #[track_caller]
    pub fn threads_when(&self, pid: u32, holds: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        let mut threads = Vec::new();
        super::eventually("the threads are in place", || {
            threads = list(&self.json(&format!("threads -p {pid}"))["threads"]).into();
            println!("{:.2000}", Value::from(threads.clone()).to_string());
            holds(&threads)
        });
        threads
    }

    pub fn report(&self) -> Report {
        Report(self.json("report"))
    }

    pub fn calls(&self) -> Calls {
        self.calls_in("")
    }

    pub fn calls_in(&self, file: &str) -> Calls {
        let lines = self.ok(&format!("slowcall calls --json {file}"));
        Calls(lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
    }
}

pub struct Report(pub Value);

impl Report {
    pub fn rows(&self) -> &[Value] {
        self.0["functions"].as_array().unwrap()
    }

    #[track_caller]
    pub fn row(&self, name: &str) -> &Value {
        self.rows().iter().find(|row| row["name"] == name).unwrap_or_else(|| panic!("{name} is not in the report"))
    }

    pub fn count(&self, name: &str) -> u64 {
        self.rows().iter().filter(|row| row["name"] == name).map(|row| row["calls"].as_u64().unwrap()).sum()
    }

    pub fn is_skipped(&self, name: &str) -> bool {
        self.0["skipped"].as_array().unwrap().iter().any(|row| row["name"] == name)
    }
}

pub struct Calls(pub Vec<Value>);

impl Calls {
    pub fn of(&self, name: &str) -> Vec<&Value> {
        self.0.iter().filter(|call| call["function"] == name).collect()
    }

    /// The different values of a field among a function's calls.
    pub fn distinct(&self, name: &str, field: &str) -> Vec<String> {
        let values = self.of(name).into_iter().map(|call| call[field].to_string().replace('"', ""));
        values.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The functions that a function was called from. An empty name stands for none.
    pub fn parents(&self, name: &str) -> Vec<&str> {
        let parents = self.of(name).into_iter().map(|call| call["parent"].as_u64());
        let names = parents.map(|id| id.map_or("", |id| self.0[id as usize]["function"].as_str().unwrap()));
        names.collect::<BTreeSet<_>>().into_iter().collect()
    }
}

pub fn path_of(part: &Value) -> Vec<&str> {
    part["path"].as_array().unwrap().iter().map(|frame| frame["function"].as_str().unwrap()).collect()
}

/// The longest part of the cause that has most of a stall's time, after checking that the parts add up.
#[track_caller]
pub fn chief_part(stall: &Value) -> &Value {
    let parts = stall["causes"].as_array().unwrap_or_else(|| panic!("there is no stall"));
    let time_of = |parts: &mut dyn Iterator<Item = &Value>| parts.map(|part| part["ns"].as_u64().unwrap()).sum::<u64>();
    assert_eq!(Some(time_of(&mut parts.iter())), stall["duration_ns"].as_u64(), "{stall}");
    parts
        .iter()
        .rev()
        .max_by_key(|part| time_of(&mut parts.iter().filter(|other| other["cause"] == part["cause"])))
        .unwrap()
}

/// The causes with which a machine can hold up any program at any time. A hypervisor's steal looks like running.
const MACHINE_CAUSES: [&str; 5] = ["preempted", "tracer", "cpu", "kernel", "page_faults"];

pub fn may_be_the_machine(stall: &Value) -> bool {
    MACHINE_CAUSES.iter().any(|cause| chief_part(stall)["cause"] == *cause)
}

impl Work {
    /// The chief part of the stall that the test has planted, which `is_planted` knows by that part. It must be
    /// the first stall that `explain` lists, but for those with which the machine has held the program up.
    #[track_caller]
    pub fn planted(&self, is_planted: impl Fn(&Value) -> bool) -> Value {
        let explained = self.json("explain");
        let mut stalls = list(&explained["stalls"]).iter();
        let first = stalls.find(|stall| is_planted(chief_part(stall)) || !may_be_the_machine(stall));
        let part = first.map(chief_part).filter(|part| is_planted(part));
        part.unwrap_or_else(|| panic!("the planted stall is not first:\n{}", self.ok("slowcall explain"))).clone()
    }
}
