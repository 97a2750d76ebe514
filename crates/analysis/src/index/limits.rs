//! How much detail the index holds in memory. Anything finer stays in the recording's chunks, and is decoded when a
//! window of time is loaded.

use slowcall_format::base::units::Nanos;

/// A call that lasts this long is *long*. A shorter one has hardly waited, and is no stall. The index knows which chunks
/// have long calls.
pub const MIN_LONG_CALL: Nanos = Nanos(20_000);

/// The index decodes the events that last this long, and lists such spans and exchanges. Of most others it reads only
/// the header.
pub const MIN_DECODED_EVENT: Nanos = crate::thresholds::MIN_EXCESS;

/// The index lists the waits for a CPU that last this long.
pub const MIN_LISTED_READY: Nanos = crate::thresholds::LONG_DELAY;

/// A list of spans, exchanges or waits that grows to twice this length is cut to this many of the longest.
pub const MAX_LISTED: usize = 200_000;

/// Of the requests that are not late, and likewise of the dependencies, at least this many of the longest are listed.
pub const MAX_USUAL_EXCHANGES: usize = 8192;

/// A longer event is held in memory, so that its chunk needn't be read for every window of time that it touches.
pub const MAX_SHORT_EVENT: Nanos = Nanos(5_000_000_000);
