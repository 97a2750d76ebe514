//! Many hosts' recordings: merged by `report` and `explain`, and as tables in DuckDB and Spark.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::*;

const OLD: &str = "web-0 web-1 web-2";
const NEW: &str = "web-3 'web 4/../x'.data";
const ODD: &str = "web 4/../x";

/// Three hosts on one build and two on the next. The last is eight times slower, and alone has a lock stall.
fn fleet(work: &Work) {
    work.workload("stalls");
    for kind in ["none", "lock"] {
        work.ok(&format!("slowcall record --budget off -o {kind} -- stalls {kind} 3000"));
    }
    work.ok("mkdir 'web 4'");
    for (number, host) in ["web-0", "web-1", "web-2", "web-3", ODD].into_iter().enumerate() {
        let (from, to) = if host == ODD { ("lock", "x.data") } else { ("none", host) };
        rewrite(&work.path(from), &work.path(to), number as i64 * 1_000_000_000, |recording| {
            recording.start.host = host.into();
            recording
                .modules
                .values_mut()
                .for_each(|module| module.build_id = if number < 3 { "0d" } else { "0e" }.into());
            for (_, tally) in recording.summary.functions.iter_mut().filter(|_| host == ODD) {
                tally.histogram =
                    Vec::from_iter(tally.histogram.buckets().iter().map(|&(bucket, calls)| (bucket + 24, calls)))
                        .into();
                (tally.max_ns.0, tally.total_ns.0) = (8 * tally.max_ns.0, 8 * tally.total_ns.0);
            }
        });
    }
}

fn row<const N: usize>(value: &Value, keys: [&str; N]) -> Vec<String> {
    keys.map(|key| value[key].as_str().map_or(value[key].to_string(), Into::into)).into()
}

#[test]
fn an_odd_host_stands_out_and_both_engines_agree_with_report_and_explain() {
    let work = Work::alone();
    fleet(&work);
    let (report, explanation) = (work.json(&format!("report {OLD} {NEW}")), work.json(&format!("explain {OLD} {NEW}")));
    let odd = list(&report["odd_hosts"]);
    assert!(
        odd.iter().all(|odd| odd["host"] == ODD) && odd.iter().any(|odd| odd["function"] == "handle_request"),
        "{odd:?}"
    );
    assert!(work.ok(&format!("slowcall report {OLD} {NEW}")).starts_with("web 4/../x stands out: "));
    assert_eq!(work.json(&format!("report {OLD}"))["odd_hosts"], json!([]));
    let lock = list(&explanation["stalls"]).iter().find(|stall| chief_part(stall)["cause"] == "lock").unwrap();
    assert_eq!((&lock["host"], list(&lock["hosts"]).len(), &lock["hosts"][0]["odd"]), (&json!(ODD), 1, &json!(true)));

    // Each host by itself and at the same time, and then all again.
    work.ok(&format!("for host in {OLD} {NEW}; do slowcall export --format parquet \"$host\" -o tables & done; wait"));
    work.ok(&format!("cp web-0 copy && slowcall export --format parquet copy {OLD} {NEW} -o tables"));
    assert_eq!(work.ok("find tables -type f -perm 600 | wc -l; find tables -type f | wc -l"), "25\n25\n");
    let mut queries = Vec::from(["fleet_p99", "odd_hosts", "release", "top_causes"].map(query));
    queries.push("select c.id, coalesce(c.parent, -1), c.function, c.tid, c.start_ns, c.duration_ns, c.end from calls c where host = 'web-1' order by 1;".into());
    let answers = work.sql("duckdb", &queries);
    assert_eq!(answers, work.sql("spark", &queries));
    let [percentiles, odd_hosts, release, causes, calls] = &answers[..] else { panic!("{answers:?}") };

    let sides = [OLD, NEW].map(|hosts| Report(work.json(&format!("report {hosts}"))));
    for (side, build) in sides.iter().zip(["0d", "0e"]) {
        for function in side.rows().iter().filter(|function| int(&function["timed_calls"]) >= 100) {
            let mut expected = row(function, ["name", "module", "timed_calls", "p50_ns", "p99_ns", "max_ns"]);
            expected.insert(2, build.into());
            assert!(percentiles.contains(&expected), "{expected:?} is not in {percentiles:?}");
        }
    }
    let expected =
        odd.iter().map(|odd| row(odd, ["host", "function", "module", "percentile", "ns", "median_ns", "hosts"]));
    assert_eq!(BTreeSet::from_iter(odd_hosts.clone()), expected.collect());
    let figures =
        ["p50_ns", "p99_ns"].map(|key| sides.each_ref().map(|side| side.row("handle_request")[key].to_string()));
    let expected =
        [["handle_request", "stalls", "0d", "0e"].map(String::from).as_slice(), figures.as_flattened()].concat();
    assert!(release.contains(&expected), "{expected:?} is not in {release:?}");
    let of_stall = |stall: &Value| {
        let lost: i64 = list(&stall["hosts"]).iter().map(|host| int(&host["lost_ns"])).sum();
        [int(&stall["count"]), list(&stall["hosts"]).len() as i64, lost].map(|number| number.to_string()).to_vec()
    };
    // The query groups by the chief cause and `explain` by the root cause, so the machine's own stalls can fall in other groups.
    let totals = |groups: Vec<Vec<String>>| {
        [0, 2].map(|column| groups.iter().map(|group| group[column].parse::<i64>().unwrap()).sum::<i64>())
    };
    assert_eq!(
        totals(causes.iter().map(|row| row[2..5].to_vec()).collect()),
        totals(list(&explanation["stalls"]).iter().map(of_stall).collect())
    );
    assert!(
        causes.iter().any(|row| row[0] == "lock" && row[1].contains("lookup_entry") && row[2..5] == of_stall(lock)),
        "{causes:?}"
    );
    let expected = work.calls_in("web-1").0.into_iter().map(|mut call| {
        call["parent"] = call["parent"].as_i64().unwrap_or(-1).into();
        row(&call, ["id", "parent", "function", "tid", "start_ns", "duration_ns", "end"])
    });
    assert!(calls.len() > 1000 && *calls == Vec::from_iter(expected));
}

#[test]
fn a_folder_that_is_exported_as_it_changes_has_each_call_once() {
    let work = Work::new();
    let mut server = work.workload("server").serve("server");
    let mut recorder = work.attach(
        server.pid(),
        "-o flight --when 'main > 100min' --before 60s --min-duration 0 --kernel off --budget off",
    );
    assert!(recorder.line().ends_with("matches 1 function: main"));
    let mut snapshots = Vec::new();
    for _ in 0..3 {
        server.ask();
        snapshots.push(work.ok(&format!("slowcall snapshot {}", server.pid())).trim().to_owned());
        assert!(recorder.line().contains("a snapshot was asked for"));
        if snapshots.len() == 2 {
            work.ok(&format!("slowcall export --format parquet flight -o tables && mv {} old", snapshots[1]));
        }
    }
    server.ask();
    recorder.interrupt();
    work.ok("slowcall export --format parquet flight -o tables && slowcall export --format parquet old -o tables");

    let ended = work.calls_in(&snapshots[2]).0.iter().filter(|call| call["end"] != "open").count();
    let timed: i64 = list(&work.json("report flight")["functions"]).iter().map(|row| int(&row["timed_calls"])).sum();
    let queries = [
        "select count(*), count(distinct recording) from calls c where c.end <> 'open';",
        "select sum(calls) from histograms;",
    ];
    let answers = work.sql("duckdb", &queries.map(Into::into));
    assert_eq!(answers.concat().concat(), [ended.to_string(), "3".into(), timed.to_string()]);
}

#[test]
fn the_tables_say_which_functions_were_light_and_the_queries_read_them_beside_older_files() {
    let work = Work::alone();
    work.workload("light").ok("slowcall record --kernel off --budget off --timing light -- ./light long");
    work.ok("slowcall export --format parquet -o tables");
    let ticks = |table| {
        format!(
            "select distinct function, coalesce(tick_ns, 0) from {table} where function in ('step', 'main') order by 1;"
        )
    };
    let answers = work.sql("duckdb", &["calls", "histograms", "stalls"].map(ticks));
    assert!(answers[..2].iter().all(|rows| *rows == [["main", "0"], ["step", "1000000"]]), "{answers:?}");
    assert_eq!(answers[2], [["step", "1000000"]]);

    // DuckDB takes the columns from the first file, so an older one goes at each end in turn.
    work.sql("duckdb", &["copy (select * exclude (tick_ns) from histograms) to 'older.parquet';".into()]);
    for name in ["zz", "00"] {
        work.ok(&format!("cp older.parquet tables/histograms/{name}.parquet"));
        assert!(work.sql("duckdb", &[query("fleet_p99")])[0].iter().any(|row| row[0] == "step"));
    }
}

#[test]
fn what_cant_be_read_or_written_is_named() {
    let work = Work::new();
    work.ok(&format!(
        "cp '{}' good; echo no >junk; head -c 2000 good >cut",
        source("tests/recordings/version-1-custom.data").display()
    ));
    for command in ["explain --json", "report --json", "request --json"] {
        let done = work.run(&format!("slowcall {command} good junk"));
        assert!(
            text(&done.stderr).contains("junk is not") && text(&done.stdout).contains(r#""complete":false"#),
            "{command}"
        );
    }
    work.refuses("slowcall export --format parquet junk -o tables", 1, &["junk is not"]);
    work.refuses("slowcall export --format parquet good -o good", 1, &["can't write good"]);
    work.refuses("slowcall export --format parquet good", 2, &["--output"]);
    work.refuses("slowcall export --format dot good -o http://127.0.0.1:1", 1, &["only otlp"]);
    assert!(!work.path("tables").exists());

    // A copy that is cut short doesn't take the place of the whole.
    work.ok("slowcall export --format parquet good junk -o tables && slowcall export --format parquet cut -o tables");
    let values = work.calls_in("good").0.into_iter().map(|call| call["values"].clone());
    let found =
        work.sql("duckdb", &["select coalesce(c.values, 'null') from calls c order by id;".into()]).concat().concat();
    assert_eq!(
        Vec::from_iter(found.iter().map(|text| serde_json::from_str::<Value>(text).unwrap())),
        Vec::from_iter(values)
    );
    assert!(found.iter().any(|text| text != "null"));
}

#[test]
fn row_groups_keep_their_own_values() {
    let work = Work::new();
    work.workload("calls")
        .ok(&format!("slowcall record {EVERYTHING} --kernel off --only leaf --capture 'leaf(arg0)' -- calls 30"));
    work.ok("slowcall export --format parquet -o tables && slowcall calls --json >calls.json");
    let columns = "c.id, c.function, c.pid, c.tid, c.start_ns, c.duration_ns, c.end";
    let same = format!(
        "select count(*) from (select {columns}, c.values::json->>'arg0' from calls c intersect \
         select {columns}, c.values->>'arg0' from read_json('calls.json', columns = {{id: 'bigint', 'function': 'text', pid: 'int', tid: 'int', start_ns: 'bigint', duration_ns: 'bigint', 'end': 'text', 'values': 'json'}}) c);"
    );
    let queries = [same, "select count(*), count(distinct recording) from calls;".into()];
    let listed = work.read("calls.json").lines().count();
    assert!(listed > 270_000);
    assert_eq!(work.sql("duckdb", &queries).concat().concat(), [listed.to_string(), listed.to_string(), "1".into()]);
}
