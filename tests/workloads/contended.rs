//! A request loop in which one request waits for a lock or a condition of the standard library.
//! Usage: contended mutex|rwlock|condvar

use std::hint::black_box;
use std::sync::{Barrier, Condvar, Mutex, RwLock};
use std::thread;
use std::time::Duration;

static TABLE: Mutex<u64> = Mutex::new(0);
static CONFIG: RwLock<u64> = RwLock::new(0);
static FILLED: Condvar = Condvar::new();
static HELD: Barrier = Barrier::new(2);

#[inline(never)]
fn compact_table() {
    HELD.wait();
    thread::sleep(Duration::from_millis(200));
    black_box(());
}

#[inline(never)]
fn handle_request(awaits_filling: bool) -> u64 {
    let table = FILLED.wait_while(TABLE.lock().unwrap(), |entries| awaits_filling && *entries == 0).unwrap();
    (0..5000).map(black_box).sum::<u64>() + *table + *CONFIG.read().unwrap()
}

fn main() {
    let kind = std::env::args().nth(1).unwrap();
    let is_condvar = kind == "condvar";
    let mut compact = Some(move || {
        let held = ((kind == "mutex").then(|| TABLE.lock()), (kind == "rwlock").then(|| CONFIG.write()));
        compact_table();
        drop(held);
        if is_condvar {
            *TABLE.lock().unwrap() += 1;
            FILLED.notify_one();
        }
    });
    for request in 0..300 {
        if let Some(compact) = compact.take_if(|_| request == 250) {
            thread::Builder::new().name("compactor".into()).spawn(compact).unwrap();
            HELD.wait();
        }
        black_box(handle_request(is_condvar && request == 250));
        thread::sleep(Duration::from_micros(500));
    }
}
