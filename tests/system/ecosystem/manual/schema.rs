//! Holds the JSON of each command to docs/schema.json.

use crate::support::*;

#[test]
fn the_json_of_each_command_has_just_the_fields_of_the_schema() {
    let work = Work::new();
    work.workload_with("stalls", "-g").workload("orders").workload("marked").workload("stuck");
    work.ok("slowcall record -o lock -- ./stalls lock && slowcall record -o cpu --timing light -- ./stalls cpu");
    work.ok("slowcall record -o spans -- ./marked");
    work.ok(
        "slowcall record -o values --min-duration 0 --capture 'place_order(arg0) -> ret' --usdt shop:order -- ./orders",
    );
    let (redis, cli) = work.redis(free_port(), "--enable-debug-command yes");
    let mut recorder = work.attach(redis.pid(), "--request-text -o requests");
    work.ok(&format!("{cli} -r 100 ping && {cli} debug sleep 0.2"));
    recorder.interrupt();
    let stuck = work.serve("./stuck deadlock");

    let mut outputs = vec![
        ("threads", format!("threads -p {}", stuck.pid())),
        ("functions", "functions orders".into()),
        ("requests", "request spans".into()),
        ("report", "report cpu --baseline lock".into()),
        ("report", "report cpu --samples".into()),
        ("call", "calls values".into()),
        ("event", "calls --events values".into()),
        ("event", "calls --events spans".into()),
    ];
    for recordings in ["lock", "cpu", "spans", "values", "requests", "lock requests"] {
        outputs.extend(["explain", "report"].map(|command| (command, format!("{command} {recordings}"))));
    }
    for (definition, arguments) in outputs {
        work.follows_schema(definition, &arguments);
    }
}
