//! A slow request is followed through nginx, gunicorn and PostgreSQL, on hosts with clocks of their own and with NAT between.

use crate::support::services::chain::{ALL, Chain, INCIDENTS, JoinScore, PARENT_ID, TRACE_ID, has_in_headline};
use crate::support::*;

#[test]
#[ignore = "needs root"]
fn each_slow_request_leads_to_its_own_statement() {
    for (has_nat, prefix) in [(true, ""), (false, WITHOUT_BPF)] {
        let work = Work::alone();
        let chain = Chain::start(&work, has_nat);
        chain.record(prefix, ["--request-text"; 3], || chain.send_slow_requests(40));
        chain.shift_wall_clocks();
        let mut stalls = chain.slow_requests();
        chain.follower().follow(&mut stalls);
        let score = JoinScore::of(&stalls);
        // A machine that holds a server up for some tens of milliseconds gives a few requests another chief cause.
        assert!(stalls.len() == 240 && score.right >= 200 && score.wrong_and_unmarked == 0, "{prefix}: {score:?}");
        assert!(!has_nat || score.inferred < 24, "{score:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn the_answer_the_view_and_the_exports_end_at_the_row_lock() {
    let work = Work::alone();
    let chain = Chain::start(&work, true);
    INCIDENTS.into_iter().rev().for_each(|incident| chain.grade(incident).unwrap_or_else(|fault| panic!("{fault}")));
    drop(chain);
    let stalls = work.json(&format!("explain {ALL}"))["stalls"].take();
    let long = Vec::from_iter(list(&stalls).iter().filter(|stall| int(&stall["duration_ns"]) > 500_000_000));
    let in_app = &chief_part(long[0])["hops"][0];
    assert!(long.len() == 1 && long[0]["thread"] == "nginx" && in_app["host"] == "app", "{stalls}");
    assert!(work.ok("slowcall explain edge app").contains("To see what 10.0.2.80:80 did"));

    let lines = work.ok(&format!("slowcall export --format otlp {ALL} -o -"));
    let spans = Vec::from_iter(otlp::spans_in(&lines).into_iter().filter(|span| span["traceId"] == TRACE_ID));
    let parent = |span: &&serde_json::Value| spans.iter().find(|other| other["spanId"] == span["parentSpanId"]);
    let in_database = spans.iter().find(|span| span.to_string().contains("XactLockTableWait")).unwrap();
    let upwards = Vec::from_iter(std::iter::successors(Some(in_database), parent));
    let start = |span: &&serde_json::Value| span["startTimeUnixNano"].as_str().unwrap().parse::<i64>().unwrap();
    assert!(upwards.len() == 5 && upwards[4]["parentSpanId"] == PARENT_ID, "{upwards:?}");
    assert!(upwards.iter().rev().map(start).is_sorted() && start(&upwards[0]) - start(&upwards[4]) < 300_000_000);
    assert_eq!(spans.iter().filter(|span| span["parentSpanId"] == PARENT_ID).count(), 1);

    work.ok(&format!("for host in {ALL}; do slowcall export --format parquet $host -o tables; done"));
    let answers = work.sql("duckdb", &[query("root_causes")]);
    assert_eq!(answers, work.sql("spark", &[query("root_causes")]));
    let worst = Vec::from_iter(answers[0].iter().filter(|row| row[7].parse::<u64>().unwrap() > 500_000_000));
    assert!(worst.len() == 1 && worst[0][..3] == ["postgres", "db", "lock"], "{answers:?}");

    work.ok(&format!("slowcall view {ALL} --html page.html 2>log"));
    work.reader("view", "hops file://$PWD/page.html");
}

#[test]
#[ignore = "needs root"]
fn flight_recorders_keep_both_ends_and_a_timeout_is_followed() {
    let work = Work::alone();
    let chain = Chain::start(&work, true);
    let rule = "--when 'request > 400ms'";
    chain.record("", [rule, "--when 'request > 1h'", rule], || chain.make_trouble("update"));
    let text = work.ok(&format!("slowcall explain {ALL}"));
    has_in_headline(&text, INCIDENTS[0].1).unwrap();
    assert!(text.contains("in gunicorn (app/summary.data)"), "{text}");
    assert_eq!(work.json("explain app")["stalls"], serde_json::json!([]));
    drop(chain);

    work.ok("rm -r data socket");
    let chain = Chain::start(&work, false);
    chain.record("", [""; 3], || chain.time_out());
    has_in_headline(&work.ok(&format!("slowcall explain {ALL}")), INCIDENTS[1].1).unwrap();
}
