//! A moment of a recording, as people type it or copy it from a log.

use std::str::FromStr;

use jiff::civil::{DateTime, Time};
use jiff::fmt::temporal::Pieces;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use slowcall_format::base::interval::Interval;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Start, Timeline};

const FORMS: &str = "write a time such as 16:04:12, 2026-12-25 16:04:12.411 or 2026-12-25T16:04:12Z, or 90s for that long after the start";

#[derive(Clone, Debug)]
enum Anchor {
    AfterStart(Nanos),
    Absolute(Timestamp),
    /// On any day.
    Daily(Time, TimeZone),
}

#[derive(Clone, Debug)]
pub struct Moment {
    text: String,
    anchor: Anchor,
    /// The moment lasts as long as its last digit says: 16:04 is a whole minute.
    length: SignedDuration,
}

/// The length of the last place of a time of day that starts at its hours.
fn last_place(clock: &str) -> SignedDuration {
    let clock =
        &clock[..clock.find(|letter: char| !letter.is_ascii_digit() && !":.,".contains(letter)).unwrap_or(clock.len())];
    match clock.split_once(['.', ',']) {
        Some((_, fraction)) => SignedDuration::from_nanos(10i64.pow(9u32.saturating_sub(fraction.len() as u32))),
        None if clock.matches(':').count() == 1 => SignedDuration::from_mins(1),
        None => SignedDuration::from_secs(1),
    }
}

/// The name that follows a time, as it does in `explain`'s own text, must be UTC or that of the local zone.
fn zone_named(name: &str, local: TimeZone, near: Timestamp) -> Result<TimeZone, String> {
    let is_local = [0, 183].iter().any(|days| {
        local.to_offset_info(near + SignedDuration::from_hours(24 * days)).abbreviation().eq_ignore_ascii_case(name)
    });
    match name.to_ascii_uppercase().as_str() {
        "UTC" | "GMT" => Ok(TimeZone::UTC),
        _ if name.is_empty() || is_local => Ok(local),
        _ => Err(format!(
            "{name} is not this machine's zone, and such a name can mean several; write an offset, such as +02:00"
        )),
    }
}

impl FromStr for Moment {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let text = Vec::from_iter(typed.split_whitespace()).join(" ");
        let Some(hours) =
            text.find(':').map(|colon| text[..colon].trim_end_matches(|letter: char| letter.is_ascii_digit()).len())
        else {
            let offset: Nanos = text.trim_start_matches('+').parse().map_err(|_| FORMS)?;
            let length = Some(offset)
                .filter(|offset| offset.0.is_multiple_of(1_000_000_000))
                .map_or(SignedDuration::from_millis(1), |_| SignedDuration::from_secs(1));
            return Ok(Self { text, anchor: Anchor::AfterStart(offset), length });
        };
        let is_zone = |(_, name): &(&str, &str)| {
            name.bytes().all(|letter| letter.is_ascii_alphabetic()) && !name.eq_ignore_ascii_case("z")
        };
        let (time, zone) = text.rsplit_once(' ').filter(is_zone).unwrap_or((&text, ""));
        let zone = zone_named(zone, TimeZone::system(), Timestamp::now())?;
        let (date, clock) = time.split_at(hours);
        let clock = format!("{}{}", if clock.find(':') == Some(1) { "0" } else { "" }, clock.replace(' ', ""));
        // A time of day gets a date, so that one parser reads its offset too.
        let whole = format!("{}{clock}", if date.is_empty() { "2000-01-01T" } else { date });
        let pieces = Pieces::parse(&whole).map_err(|_| FORMS)?;
        let (time, zone) = (pieces.time().ok_or(FORMS)?, pieces.to_numeric_offset().map_or(zone, TimeZone::fixed));
        let anchor = match date {
            "" => Anchor::Daily(time, zone),
            _ => Anchor::Absolute(zone.to_timestamp(DateTime::from_parts(pieces.date(), time)).map_err(|_| FORMS)?),
        };
        Ok(Self { anchor, length: last_place(&clock), text })
    }
}

impl std::fmt::Display for Moment {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl Moment {
    /// Whether the moment has a part of this time of a recording.
    pub fn is_during(&self, time: Interval, start: &Start, timeline: &Timeline) -> bool {
        let on_wall_clock = |time| Timestamp::from_nanosecond(timeline.unix_ns(time)?.into()).ok();
        let wall = on_wall_clock(time.start).zip(on_wall_clock(time.end));
        let touches = |moment: Timestamp| {
            wall.is_some_and(|(start, end)| {
                moment <= end && start < moment.saturating_add(self.length).unwrap_or(moment)
            })
        };
        match &self.anchor {
            Anchor::AfterStart(offset) => {
                time.touches(Interval::starting_at(start.time_ns + *offset, self.length.unsigned_abs().into()))
            }
            Anchor::Absolute(moment) => touches(*moment),
            Anchor::Daily(moment, zone) => wall.is_some_and(|(start, _)| {
                let days = zone.to_datetime(start).date().series(jiff::Span::new().days(1)).take(2);
                days.flat_map(|day| zone.to_timestamp(day.to_datetime(*moment))).any(touches)
            }),
        }
    }
}
