//! Debian's MariaDB, which reads the header of each packet by itself.

use nix::sys::signal::Signal;

use crate::support::*;

#[test]
fn a_wait_for_a_row_has_its_own_statement_and_the_holders() {
    let (work, port) = (Work::alone(), free_port());
    let mut server = work.start(&format!(
        "/usr/sbin/mariadbd --no-defaults --skip-grant-tables --user=$(id -un) --datadir=$PWD --socket=$PWD/socket \
         --bind-address=127.0.0.1 --port={port} --innodb-flush-log-at-trx-commit=0 2>log"
    ));
    let client = format!("mariadb --no-defaults --unbuffered --skip-column-names -h 127.0.0.1 -P {port}");
    eventually("MariaDB answers", || work.run(&format!("{client} -e 'select 1'")).status.success());
    work.ok(&format!("{client} -e 'create database shop; create table shop.stock as select 0 as count'"));
    let mut recorder = work.attach(server.pid(), "--request-text");
    work.ok(&format!("seq 50 | sed 's/.*/update shop.stock set count = &;/' | {client}"));
    let mut holder = work.start(&client);
    holder.send_line("begin; select count from shop.stock for update;");
    assert_eq!(holder.line(), "50");
    let mut waiter = work.start(&client);
    waiter.send_line("select 1;\nupdate shop.stock set count = 0;");
    assert_eq!(waiter.line(), "1");
    std::thread::sleep(std::time::Duration::from_millis(700));
    holder.send_line("commit;");
    assert_eq!((waiter.finish().0, holder.finish().0), (0, 0));
    recorder.interrupt();
    server.signal(Signal::SIGTERM);
    server.finish();

    let stall = &work.json("explain")["stalls"][0];
    assert!(work.labels().contains("UPDATE=51"), "{}", work.labels());
    assert_eq!(stall["request"]["text"], "update shop.stock set count = 0", "{stall}");
    assert_eq!(chief_part(stall)["other"]["request"]["text"], "select count from shop.stock for update", "{stall}");
}
