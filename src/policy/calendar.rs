//! Calendar periods in UTC, over which `cost` is limited.

use jiff::{SignedDuration, Timestamp, ToSpan, civil::Time, tz::Offset};
use serde::{Deserialize, Serialize};

/// A kind of calendar period. A week begins on Monday.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CalendarUnit {
    Hour,
    Day,
    Week,
    Month,
    Year,
}

/// One hour, day, week, month or year. It includes `start`, and not `end`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CalendarPeriod {
    pub unit: CalendarUnit,
    pub start: Timestamp,
    pub end: Timestamp,
}

impl CalendarUnit {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "hour" | "h" | "hr" => Some(Self::Hour),
            "day" | "d" => Some(Self::Day),
            "week" | "w" => Some(Self::Week),
            "month" | "mo" => Some(Self::Month),
            "year" | "y" => Some(Self::Year),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Hour => "hour",
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
            Self::Year => "year",
        }
    }

    /// The period that `time` is in.
    pub fn period_at(self, time: Timestamp) -> CalendarPeriod {
        let civil = Offset::UTC.to_datetime(time);
        let (date, midnight) = (civil.date(), |date: jiff::civil::Date| date.to_datetime(Time::MIN));
        let (start, length) = match self {
            Self::Hour => (midnight(date) + SignedDuration::from_hours(civil.hour().into()), 1.hour()),
            Self::Day => (midnight(date), 1.day()),
            Self::Week => (midnight(date - date.weekday().to_monday_zero_offset().days()), 1.week()),
            Self::Month => (midnight(date.first_of_month()), 1.month()),
            Self::Year => (midnight(date.first_of_year()), 1.year()),
        };
        let [start, end] =
            [start, start + length].map(|civil| Offset::UTC.to_timestamp(civil).unwrap_or(Timestamp::MAX));
        CalendarPeriod { unit: self, start, end }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_follow_the_calendar() {
        for (unit, time, start, end) in [
            ("hour", "2028-02-29T23:59:59Z", "2028-02-29T23:00:00Z", "2028-03-01T00:00:00Z"),
            ("day", "2028-02-28T00:00:00Z", "2028-02-28T00:00:00Z", "2028-02-29T00:00:00Z"),
            ("week", "2027-01-03T12:00:00Z", "2026-12-28T00:00:00Z", "2027-01-04T00:00:00Z"),
            ("month", "2028-02-29T12:00:00Z", "2028-02-01T00:00:00Z", "2028-03-01T00:00:00Z"),
            ("year", "2026-12-31T23:30:00-01:00", "2027-01-01T00:00:00Z", "2028-01-01T00:00:00Z"),
        ] {
            let period = CalendarUnit::named(unit).unwrap().period_at(time.parse().unwrap());
            assert_eq!([period.start.to_string(), period.end.to_string()], [start, end]);
        }
    }
}
