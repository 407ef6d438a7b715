//! Parsers for the value types that only planner inputs use.

use std::{str::FromStr, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::policy::{
    text_value::{Shorthand, invalid, text_value},
    units::{ByteSize, Rate, TimeOrZero, parse_amount},
};

/// The largest number accepted, so that products of inputs stay finite. Its reciprocal is the smallest above 0.
const MAX_MAGNITUDE: f64 = 1e15;

/// A number that is 0 or more.
#[derive(Debug, Clone, Copy)]
pub struct NonNegative(pub f64);
text_value!(NonNegative, "a number from 0 up", "1024", ["number", "string"]);

impl FromStr for NonNegative {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.parse().ok().or_else(|| parse_amount(text));
        let is_in_range = |number: &f64| *number == 0.0 || (1.0 / MAX_MAGNITUDE..=MAX_MAGNITUDE).contains(number);
        number.filter(is_in_range).map(|number| Self(number.abs())).ok_or_else(|| invalid::<Self>(text))
    }
}

/// A number above 0.
#[derive(Debug, Clone, Copy)]
pub struct Positive(pub f64);
text_value!(Positive, "a number above 0", "85", ["number", "string"]);

impl FromStr for Positive {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse()
            .ok()
            .map(|NonNegative(number)| Self(number))
            .filter(|it| it.0 > 0.0)
            .ok_or_else(|| invalid::<Self>(text))
    }
}

/// A rate per second. It may be written with another period, as in `600/min`.
#[derive(Debug, Clone, Copy)]
pub struct PerSecond(pub f64);
text_value!(PerSecond, "a rate", "85/s", ["number", "string"]);

impl FromStr for PerSecond {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bare = text.strip_suffix("/s").unwrap_or(text).parse().map(|NonNegative(rate)| rate);
        bare.or_else(|_| text.parse().map(Rate::per_second)).map(Self).map_err(|_| invalid::<Self>(text))
    }
}

/// A bandwidth in bytes per second.
#[derive(Debug, Clone, Copy)]
pub struct Bandwidth(pub f64);
text_value!(Bandwidth, "a bandwidth in bytes a second, or in bits as in `1Gbps`", "100MB/s", "string");

impl FromStr for Bandwidth {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bits = text.strip_suffix("bps").or(text.strip_suffix("bit/s")).or(text.strip_suffix("b/s"));
        let size =
            bits.or(text.strip_suffix("/s").filter(|size| size.ends_with('B'))).and_then(|size| size.parse().ok());
        let bytes = size.map(|ByteSize(size)| size as f64 / if bits.is_some() { 8.0 } else { 1.0 });
        bytes.map(Self).ok_or_else(|| invalid::<Self>(text))
    }
}

/// Removes the thousands separators from the number that `text` begins with: any of `separators`, or a space that cannot
/// break. `None` unless it has some, each before exactly three digits.
pub fn without_thousands_separators(text: &str, separators: &[char]) -> Option<String> {
    let is_separator = |c: char| separators.contains(&c) || matches!(c, '\u{a0}' | '\u{202f}' | '\u{2009}');
    let number = text.split(|c: char| !c.is_ascii_digit() && !is_separator(c)).next()?.trim_end();
    let (first, others) = number.split_once(is_separator)?;
    let is_grouped = (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && others.split(is_separator).all(|group| group.len() == 3);
    is_grouped.then(|| number.replace(is_separator, "") + &text[number.len()..])
}

/// A pipeline stage: either a fixed time, or a group of stages that run in parallel.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct PipelineStage {
    pub name: Option<String>,
    pub time: Option<TimeOrZero>,
    pub parallel: Vec<StageSpec>,
    /// Stages that run one after another. Only the inline syntax sets this.
    #[serde(skip)]
    pub sequential: Vec<StageSpec>,
}

/// A stage as it is written in the inputs: inline text, or a map.
pub type StageSpec = Shorthand<InlineStages, PipelineStage>;

/// The inline syntax for stages: commas separate sequential stages, and `|` separates parallel ones.
#[derive(Debug, Clone)]
pub struct InlineStages(Vec<StageSpec>);
text_value!(InlineStages, "a list of stages", "search=40ms | lookup=25ms, answer=2s", "string");

impl FromStr for InlineStages {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let stage = |text: &str| {
            let (name, time) = text.rsplit_once('=').ok_or_else(|| invalid::<Self>(text.trim()))?;
            Ok(PipelineStage {
                name: Some(name.trim().to_owned()),
                time: Some(time.trim().parse()?),
                ..PipelineStage::default()
            }
            .into())
        };
        let group = |text: &str| {
            Ok(PipelineStage {
                parallel: text.split('|').map(stage).collect::<Result<_, String>>()?,
                ..PipelineStage::default()
            }
            .into())
        };
        text.split([',', '\n']).filter(|text| !text.trim().is_empty()).map(group).collect::<Result<_, _>>().map(Self)
    }
}

impl From<InlineStages> for PipelineStage {
    fn from(line: InlineStages) -> Self {
        Self { sequential: line.0, ..Self::default() }
    }
}

impl PipelineStage {
    /// The names and times on the critical path. A parallel group contributes its slowest member.
    pub fn steps(&self) -> Result<Vec<(String, Duration)>, String> {
        let each = |stages: &[StageSpec]| stages.iter().map(|stage| stage.steps()).collect::<Result<Vec<_>, _>>();
        let total = |steps: &Vec<(String, Duration)>| steps.iter().map(|(_, time)| *time).sum::<Duration>();
        match (self.time, each(&self.parallel)?.into_iter().max_by_key(total), self.name.clone()) {
            (Some(time), None, name) => Ok(vec![(name.unwrap_or_else(|| "stage".to_owned()), time.0)]),
            (None, Some(slowest), Some(name)) => Ok(vec![(name, total(&slowest))]),
            (None, Some(slowest), None) => Ok(slowest),
            (None, None, _) if !self.sequential.is_empty() => Ok(each(&self.sequential)?.concat()),
            _ => Err("stages: each takes either a `time` or a `parallel` group".to_owned()),
        }
    }
}
