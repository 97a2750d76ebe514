//! `request` on real hosts: namespaces with clocks of their own.

use serde_json::{Value, json};

use crate::support::requests::*;
use crate::support::*;

const ALL: &str = "front leaf-a leaf-b";

/// Each leaf's monotonic clock and wall clock, against the front end's.
const OFFSETS: [(&str, i64, i64); 2] = [("leaf-a", -5 * SECOND, 3 * SECOND), ("leaf-b", 993 * SECOND, -4 * SECOND)];

fn record_hosts(work: &Work, arguments: &str) {
    work.workload("hosts")
        .ok(&format!("unshare --net --mount '{}' {arguments}", source("tests/workloads/hosts.sh").display()));
    for (host, _, skew) in OFFSETS.into_iter().chain([("front", 0, 0)]) {
        rewrite(&work.path(&format!("{host}.data")), &work.path(host), skew, |_| {});
    }
}

#[test]
#[ignore = "needs root"]
fn a_lock_in_one_leaf_is_blamed_across_three_clocks() {
    let work = Work::alone();
    record_hosts(&work, "traceparent");
    let slowest = &work.json(&format!("request {ALL}"))["requests"];
    assert_eq!((&slowest[0]["id"], &slowest[0]["host"], list(slowest).len()), (&json!(TRACE), &json!("front"), 100));

    let trace = work.json(&format!("request {TRACE} leaf-b leaf-a front"));
    let (links, blamed) = checked(&trace);
    assert_eq!((links.join(", ").as_str(), &blamed["host"]), ("front > leaf-a, front > leaf-b", &json!("leaf-b")));
    for (host, offset, skew) in OFFSETS {
        let clock = list(&trace["clocks"]).iter().find(|clock| clock["host"] == host).unwrap();
        let errors = [int(&clock["offset_ns"]) - offset, int(&clock["wall_offset_ns"]) - skew].map(i64::abs);
        assert!(errors.iter().all(|&error| error < 1_000_000) && int(&clock["uncertainty_ns"]) < 1_000_000, "{clock}");
    }
    let part = chief_part(&trace["stall"]);
    assert_eq!((&part["cause"], &part["other"]["thread"]), (&json!("lock"), &json!("compactor")), "{trace}");
    assert!(path_of(part).contains(&"lookup_entry") && path_of(&part["other"]).contains(&"compact_table"), "{part}");
    let typed =
        work.ok(&format!("slowcall request ' Traceparent: 00-{}-00F067AA0BA902B7-01' {ALL}", TRACE.to_uppercase()));
    assert!(typed.contains("(compactor), which was sleeping") && typed.contains("wall clock 3."), "{typed}");

    // The slow leaf's recording is damaged.
    work.write("junk", "not a recording");
    let done = work.run(&format!("slowcall request {TRACE} front leaf-a junk --json"));
    let trace: Value = serde_json::from_slice(&done.stdout).unwrap();
    assert!(text(&done.stderr).contains("junk is not a slowcall recording") && trace["complete"] == false);
    assert_eq!(checked(&trace).1["gap"], true, "{trace}");
    // The front end's is missing.
    let trace = work.json(&format!("request {TRACE} leaf-a leaf-b"));
    assert_eq!(checked(&trace).1["host"], "leaf-b");
    assert!(trace["legs"][1]["parent"].is_null() || trace["legs"][1]["inferred"] == true, "{trace}");

    work.ok(&format!("slowcall export --format perfetto {ALL} -o trace"));
    let [flows, legs] = work.perfetto(
        "trace",
        [
            "select a.name || ' ' || b.name || ' ' || (count(*) > 700) || ' ' || (min(b.ts - a.ts) >= 0) from flow join slice a on a.id = slice_out \
             join slice b on b.id = slice_in where a.name like 'slowcall:%' group by a.name, b.name",
            "select printf('%d', count(*)) from slice where name in ('request', 'subrequest') group by name",
        ],
    );
    assert_eq!(
        flows,
        [
            "slowcall:request__end slowcall:subrequest__end 1 1",
            "slowcall:subrequest__begin slowcall:request__begin 1 1"
        ]
    );
    assert_eq!(legs, ["1200", "800"]);

    let spans = otlp::spans_in(&work.ok("slowcall export --format otlp leaf-b -o -"));
    let stall = spans.iter().find(|span| span["traceId"] == TRACE && span["name"] == "serve").unwrap();
    assert_eq!(stall["parentSpanId"], format!("{:016x}", 16 * 200 + 3));
}

#[test]
#[ignore = "needs root"]
fn one_id_on_all_legs_will_do_even_without_marks_on_the_subrequests() {
    // With `--kernel off` there are no exchanges to join.
    for ids in ["same --kernel off", "unmarked --kernel off", "unmarked"] {
        let work = Work::new();
        record_hosts(&work, ids);
        let trace = work.json(&format!("request order-200 {ALL}"));
        let (links, blamed) = checked(&trace);
        assert_eq!((links.join(", ").as_str(), &blamed["host"]), ("front > leaf-a, front > leaf-b", &json!("leaf-b")));
        assert_eq!(blamed["inferred"], ids == "unmarked --kernel off");
    }
}
