//! `--capture`.

use serde_json::{Value, json};

use crate::support::*;

pub fn built(flags: &str) -> Work {
    let work = Work::new();
    work.ok(&format!("gcc {flags} -pthread '{}' -o orders", source("tests/workloads/orders.c").display()));
    work
}

fn values(calls: &Calls, function: &str) -> Vec<Value> {
    calls.of(function).into_iter().map(|call| call["values"].clone()).collect()
}

const RECORD: &str = "slowcall record --kernel off --min-duration 0 --budget off";

#[test]
fn each_call_of_each_thread_has_its_own_values() {
    let work = built("-O2");
    for way in ["", "--buffers per-thread", "--clock monotonic"] {
        let options = "--capture 'place_order(arg0, arg1:str) -> ret' --capture 'descend(arg0:i32)->ret:i32' --capture 'forward_order -> ret'";
        assert_eq!(work.ok(&format!("{RECORD} {way} {options} -- orders 4")), "5994000\n");
        let calls = work.calls();
        let mut found = values(&calls, "place_order");
        assert_eq!(found.pop(), Some(json!({"arg0": 0, "arg1": "forwarded", "ret": 0})));
        found.sort_by_key(|values| values["arg0"].as_u64());
        let expected = |id: u64| json!({"arg0": id, "arg1": (id != 500).then(|| format!("key-{id}")), "ret": 3 * id});
        assert_eq!(found, Vec::from_iter((0..4000).map(|call| expected(call / 4))));
        assert_eq!(
            values(&calls, "descend"),
            Vec::from_iter((0..=300).rev().map(|depth| json!({"arg0": depth, "ret": depth + 1})))
        );
        assert_eq!(
            (values(&calls, "forward_order"), values(&calls, "echo")[0].clone()),
            (vec![json!({"ret": 0})], Value::Null)
        );
    }
}

#[test]
fn a_string_is_read_as_far_as_it_is_there_and_stays_text() {
    let work = built("-O2");
    work.ok(&format!("{RECORD} --capture 'echo(arg0:str) -> ret:str' -- orders"));
    let texts = [
        json!(""),
        json!("x".repeat(256) + "…"),
        Value::Null,
        json!("\"\x1b[2J\u{fffd}"),
        json!("xxxxx"),
        json!("x".repeat(256)),
    ];
    assert_eq!(values(&work.calls(), "echo"), texts.map(|text| json!({"arg0": text, "ret": text})));
    assert!(work.ok("slowcall calls").contains(r#"echo(arg0="\"\u{1b}[2J"#));
}

#[test]
fn debug_information_gives_names_and_types() {
    for flags in ["-g -O0", "-g -gz -O2"] {
        let work = built(flags);
        work.ok(&format!(
            "{RECORD} --capture 'mixed(count, flag, a, last, arg0) -> ret' --capture 'place_order(key:str)' -- orders"
        ));
        let calls = work.calls();
        assert_eq!(
            values(&calls, "mixed"),
            [json!({"count": -2, "flag": 200, "a": -4, "last": 8, "arg0": -2, "ret": 220})]
        );
        assert_eq!(values(&calls, "place_order")[1], json!({"key": "key-1"}));
        work.refuses("slowcall record --capture 'mixed(cuont)' -- orders", 1, &["no parameter cuont", "price, count"]);
        work.refuses("slowcall record --capture 'mixed(price)' -- orders", 1, &["neither an integer nor a pointer"]);
    }
    let work = built("-O2");
    work.refuses("slowcall record --capture 'mixed(count)' -- orders", 1, &["no debug information", "arg0"]);
    work.refuses("slowcall record --capture 'mxied(arg0)' -- orders", 1, &["the nearest: mixed"]);
    work.refuses("slowcall record --capture mixed -- orders", 2, &["say what to capture"]);
    assert!(!work.path("slowcall.data").exists());
}

const STRINGS: &str = "--capture 'echo(arg0:str)' --capture 'place_order(arg0, arg1:str)'";

#[test]
fn a_filter_that_forbids_reading_costs_the_strings_and_not_the_program() {
    let work = built("-O2");
    assert_eq!(work.ok(&format!("{RECORD} {STRINGS} -- orders confined")), "1498500\n");
    let calls = work.calls();
    assert_eq!(
        (&values(&calls, "echo")[0], &values(&calls, "place_order")[1]),
        (&json!({"arg0": "before"}), &json!({"arg0": 1, "arg1": null}))
    );
}

#[test]
#[ignore = "needs root"]
fn a_filter_that_is_there_before_the_attach_costs_the_strings_and_says_so() {
    let work = built("-O2");
    let mut server = work.serve("orders confined-serve");
    let mut recorder = work.start(&format!("{RECORD} {STRINGS} -p {} 2>&1", server.pid()));
    assert!(recorder.line().contains("forbids process_vm_readv") && recorder.line().contains("tracing"));
    server.send_line("0");
    assert_eq!(server.line(), "off");
    recorder.interrupt();
    assert_eq!(values(&work.calls(), "place_order")[1], json!({"arg0": 1, "arg1": null}));
}

#[test]
fn fields_are_followed_and_a_null_on_the_way_gives_null() {
    let work = Work::new();
    let build =
        |flags: &str| work.ok(&format!("g++ {flags} '{}' -o fields", source("tests/workloads/fields.cpp").display()));
    let captured = |what: &str| {
        work.ok(&format!("{RECORD} --capture 'serve({what})' -- ./fields"));
        Value::from_iter(
            values(&work.calls(), "serve")
                .iter()
                .map(|all| Value::from_iter(what.split(", ").map(|name| all[name].clone()))),
        )
    };
    for flags in ["-g -O2", "-gdwarf-4 -O0"] {
        build(flags);
        assert_eq!(
            captured("r->status, r->uri, r->method, r->connection.from->port, r->user"),
            json!([[-404, "/cart", "GET", -80, "ada"], [200, "", null, null, ""], [null, null, null, null, null]])
        );
        assert_eq!(captured("r->connection.from->host"), json!([["localhost"], [null], [null]]));
    }
    for (field, why) in
        [("r->url", "no field url"), ("r->weight", "no integer, pointer or string"), ("r->flag", "bit field")]
    {
        work.refuses(&format!("slowcall record --capture 'serve({field})' -- ./fields"), 1, &[why]);
    }
    build("-O2");
    assert_eq!(captured("arg1, arg2"), json!([[-7, -5_000_000_000i64], [7, 5_000_000_000i64], [0, -1]]));
    work.refuses("slowcall record --capture 'serve(r->uri)' -- ./fields", 1, &["no debug information"]);
}
