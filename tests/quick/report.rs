//! `report --function` and `report --baseline`, on recordings that are written here, so that the text is exact.

use slowcall_format::base::units::Nanos;
use slowcall_format::*;

use crate::support::Work;

/// Each function comes with how many calls took how many microseconds. One without a name has only its address.
fn write(work: &Work, file: &str, functions: &[(&str, &[(u64, u64)])]) {
    let module = Module {
        id: ModuleId(0),
        name: format!("{file}-server"),
        path: String::new(),
        build_id: file.into(),
        origin: Default::default(),
    };
    let (mut catalog, mut summary) = (Catalog { modules: vec![module], ..Catalog::default() }, Summary::default());
    for (id, &(name, calls)) in (0..).map(FunctionId).zip(functions) {
        let name = Some(name.to_owned()).filter(|name| !name.is_empty());
        catalog.functions.push(Function {
            id,
            module: ModuleId(0),
            address: 16,
            name,
            file: None,
            line: None,
            wait: None,
            skipped: None,
            span: false,
        });
        let mut function_stats = CallStats::default();
        calls.iter().for_each(|&(count, micros)| (0..count).for_each(|_| function_stats.add(Nanos(micros * 1000))));
        summary.functions.push((id, function_stats));
    }
    let mut writer = Writer::new(Vec::new(), &Start::default()).unwrap();
    writer.catalog(&catalog).and_then(|()| writer.summary(&summary)).unwrap();
    work.write(file, writer.finish().unwrap());
}

fn before_and_after() -> Work {
    let work = Work::new();
    let steady: &[(u64, u64)] = &[(9000, 10), (900, 12), (100, 20)];
    write(
        &work,
        "old",
        &[("handle", steady), ("parse", steady), ("same", steady), ("rare", &[(2, 5)]), ("gone", steady), ("", steady)],
    );
    let tail: &[(u64, u64)] = &[(9000, 10), (700, 12), (299, 400), (1, 60_000)];
    write(
        &work,
        "new",
        &[
            ("handle", tail),
            ("parse", &[(500, 4)]),
            ("same", steady),
            ("rare", &[(2, 900)]),
            ("added", steady),
            ("", tail),
        ],
    );
    work
}

#[test]
fn a_baseline_shows_the_changes_that_the_calls_bear_out() {
    let work = before_and_after();
    insta::assert_snapshot!(work.ok("slowcall report new --baseline old"));
    let changes = &work.json("report new --baseline old")["changes"];
    assert_eq!((&changes[0]["name"], &changes[0]["changed"]), (&"handle".into(), &serde_json::json!(["p99"])));
    assert!(work.ok("slowcall report new --baseline new").starts_with("No function's median or tail has changed"));
    work.refuses("slowcall report new --baseline missing", 1, &["there is no missing"]);
}

#[test]
fn a_histogram_shows_the_one_slow_call() {
    let work = before_and_after();
    insta::assert_snapshot!(
        work.ok("slowcall report new --function 'h*'; slowcall report new --function handle --baseline old")
    );
    let rows = &work.json("report new --function handle")["functions"];
    let counts = rows[0]["histogram"].as_array().unwrap().iter().map(|bucket| bucket["calls"].as_u64().unwrap());
    assert_eq!((rows.as_array().unwrap().len(), Vec::from_iter(counts)), (1, vec![9000, 700, 299, 1]));
    work.refuses("slowcall report new --function hnadle", 1, &["the nearest: handle"]);
}
