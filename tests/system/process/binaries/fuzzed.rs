//! The fuzz targets whose seeds are compiled: the planners, the plan cache, and the reader of eBPF objects.

use crate::fuzzing::{fuzz, targets};
use crate::support::*;

#[test]
fn binaries() {
    let work = Work::new();
    let builds = [
        "gcc -O2 -g -pthread workloads/orders.c",
        "gcc -O2 -s programs/jump_tables.c",
        "g++ -O2 programs/cxx_exceptions.cpp",
        "clang-19 -O2 -fxray-instrument -fxray-instruction-threshold=1 -fno-xray-link-deps programs/tail_calls.c",
    ];
    let build = |line: &str| {
        work.ok(&format!("cd '{}' && {line} -Wl,-z,noseparate-code -o \"$OLDPWD/built\"", source("tests").display()));
        std::fs::read(work.path("built")).unwrap()
    };
    fuzz("planner", targets::planner, 1000, &builds.map(build));
}

#[test]
fn ebpf_objects() {
    let work = Work::new();
    let objects = ["MAPS", "WRONG", "trigger"].map(|name| {
        work.ok(&format!("llvm-strip-19 --strip-debug {}", work.bpf(name)));
        std::fs::read(work.path(&format!("{name}.o"))).unwrap()
    });
    fuzz("bpf_object", targets::bpf_object, 3000, &objects);
}

#[test]
fn go_programs() {
    let work = Work::new();
    work.write("main.go", "package main\n\nfunc main() { println(len(make(chan int))) }\n");
    work.ok(&format!("{} build -ldflags='-s -w' -o built main.go", go::Go::INSTALLED.command("")));
    fuzz("go_tables", targets::go_tables, 12, &[std::fs::read(work.path("built")).unwrap()]);
}

#[test]
fn cached_plans() {
    let work = Work::new();
    work.workload("orders").ok("slowcall record --kernel off -- ./orders && cp .cache/slowcall/$(readelf -n orders | sed -n 's/.*Build ID: //p')* entry");
    let entry = std::fs::read(work.path("entry")).unwrap();
    let (_, plan) = postcard::take_from_bytes::<(u64, Option<u64>)>(&entry[16..]).unwrap();
    assert!(postcard::from_bytes::<slowcall_recorder::binaries::planning::ModulePlan>(plan).is_ok());
    fuzz("cached_plan", targets::cached_plan, 5000, &[plan.into()]);
}
