//! Advances the light probes' ticks. The event loop does that in each round or, for finer ticks, a thread of their own.
//!
//! A late tick makes a caught call seem shorter, and never longer, since the probes go by the time at which it came.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::clock::Clock;
use crate::image::timebase::Timebase;
use crate::shm::{SharedMemory, light};

/// The ticks of one image.
pub struct ImageTicks {
    shared: Arc<SharedMemory>,
    timebase: Timebase,
    tick: Mutex<u32>,
}

impl ImageTicks {
    pub fn new(shared: Arc<SharedMemory>, timebase: Timebase) -> Self {
        let tick = if shared.layout.has_light() {
            light::advance(&shared, 0, || timebase.to_probes(timebase.began()))
        } else {
            0
        };
        Self { shared, timebase, tick: Mutex::new(tick) }
    }

    /// Returns the new tick.
    pub fn advance(&self, clock: &Clock) -> u32 {
        let mut tick = self.tick.lock();
        *tick = light::advance(&self.shared, *tick, || self.timebase.to_probes(clock.now()));
        *tick
    }
}

type Images = Mutex<Vec<Weak<ImageTicks>>>;

/// Its thread ends soon after it is dropped.
pub struct Ticker(Arc<Images>);

impl Ticker {
    pub fn start(period: Duration, clock: Clock) -> std::io::Result<Self> {
        let images = Arc::<Images>::default();
        let watched = Arc::downgrade(&images);
        let advance = move |images: Arc<Images>| {
            images.lock().retain(|ticks| ticks.upgrade().map(|ticks| ticks.advance(&clock)).is_some());
        };
        std::thread::Builder::new().name("ticker".into()).spawn(move || {
            while watched.upgrade().map(&advance).is_some() {
                std::thread::sleep(period);
            }
        })?;
        Ok(Self(images))
    }

    /// Advances these ticks from now on, until their image ends.
    pub fn add(&self, ticks: &Arc<ImageTicks>) {
        self.0.lock().push(Arc::downgrade(ticks));
    }
}
