//! What the headings of a table of samples say: which column holds the latencies, and in what unit.

use crate::stats::printable;

/// The words that name each unit in a heading, and its length in milliseconds.
const UNITS: [(&[&str], f64); 5] = [
    (&["ns", "nsec", "nanos", "nanosecond", "nanoseconds"], 1e-6),
    (&["us", "µs", "μs", "usec", "usecs", "µsec", "μsec", "micro", "micros", "microsecond", "microseconds"], 1e-3),
    (&["ms", "msec", "msecs", "milli", "millis", "millisecond", "milliseconds"], 1.0),
    (&["s", "sec", "secs", "second", "seconds"], 1e3),
    (&["mins", "minute", "minutes"], 6e4),
];
/// The words by which a table's column of latencies is known, besides a unit.
const LATENCY_WORDS: [&str; 4] = ["latency", "latencies", "duration", "elapsed"];
/// Headings that mean a latency only when they stand alone, unlike in `total_tokens`.
const LATENCY_HEADINGS: [&str; 2] = ["total", "e2e"];
/// A column with one of these words holds points in time, unless it goes from one `to` another.
const TIMESTAMP_WORDS: [&str; 7] = ["timestamp", "ts", "at", "start", "started", "end", "epoch"];

/// The index of the one column of latencies.
pub fn latency_column(headings: &[String]) -> Result<usize, String> {
    let is_latency = |heading: &str| {
        let words = words(heading);
        let has = |known: &[&str]| words.iter().any(|word| known.contains(&word.as_str()));
        let is_timestamp = has(&TIMESTAMP_WORDS) && !has(&["to"]);
        has(&LATENCY_WORDS)
            || is_one_of(heading, &LATENCY_HEADINGS)
            || unit_of(heading).is_ok_and(|unit| unit.is_some()) && !is_timestamp
    };
    match (0..headings.len()).filter(|at| is_latency(&headings[*at])).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        _ => Err(format!(
            "cannot tell which of the columns `{}` holds the latencies; keep only that one",
            printable(&headings.join("`, `"))
        )),
    }
}

/// The words of a heading in lower case, whether it is written as `latency (ms)`, `latency_ms` or `latencyMs`.
fn words(heading: &str) -> Vec<String> {
    let (mut spaced, mut is_after_lower_case) = (String::new(), false);
    for c in heading.replace(['\'', '’'], "").chars() {
        spaced.extend((c.is_uppercase() && is_after_lower_case).then_some(' '));
        spaced.extend(c.to_lowercase());
        is_after_lower_case = c.is_ascii_lowercase();
    }
    spaced.split(|c: char| !c.is_alphabetic()).map(str::to_owned).collect()
}

/// The length in milliseconds of the unit that a heading names, if it names one.
pub fn unit_of(heading: &str) -> Result<Option<f64>, String> {
    // `US` is a country, and the unit in `tokens/s` or `tokens per second` is that of a rate.
    let mut words = words(&heading.replace("US ", "").replace(" US", "").replace('/', " per "));
    words.retain(|word| !word.is_empty());
    if let Some(at) = words.iter().position(|word| word == "per").filter(|at| at + 1 < words.len())
        && !words.iter().any(|word| word == "time" || LATENCY_WORDS.contains(&word.as_str()))
    {
        words.remove(at + 1);
    }
    // Alone, `min` could be a minimum.
    words.extend(heading.contains("(min)").then(|| "minutes".to_owned()));
    let mut named = UNITS.iter().filter(|(names, _)| words.iter().any(|word| names.contains(&word.as_str())));
    match (named.next(), named.next()) {
        (Some(_), Some(_)) => Err(format!("the heading `{}` names two units", printable(heading.trim()))),
        (unit, _) => Ok(unit.map(|(_, ms)| *ms)),
    }
}

/// Whether `cell` is one of the `known` labels, in any case and with or without a colon.
pub fn is_one_of(cell: &str, known: &[&str]) -> bool {
    known.iter().any(|word| cell.trim_end_matches(':').eq_ignore_ascii_case(word))
}
