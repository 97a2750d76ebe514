//! Requests with a span that ends on another thread. One of them is slow.

use std::time::Duration;

use slowcall_marks::{event, request, span};

fn main() {
    for number in 0..100 {
        let _request = request(format!("request-{number}"));
        let span = span!("checkout");
        event!("cache_miss", -number);
        let finish = move || {
            if number == 70 {
                std::thread::sleep(Duration::from_millis(300));
            }
            drop(span);
        };
        std::thread::spawn(finish).join().unwrap();
    }
}
