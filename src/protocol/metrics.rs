//! Parses an engine's load from the Prometheus text format.
//!
//! The metrics' names are in each [`EngineProfile`]. Those of every engine are recognised, whichever was detected.

use std::collections::BTreeMap;

use super::engine::{AdapterMetric, CapacityMetric, EngineProfile, MetricsProfile};
use crate::{policy::units::round_to_u64, runtime::hash::xxh3_64};

/// An engine's load as its metrics report it. It includes the requests of other gateways and callers.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct EngineGauges {
    pub running: u32,
    pub waiting: u32,
    /// The share of its KV cache that running requests hold.
    pub kv_use: f64,
}

/// The outstanding work on a backend.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct BackendLoad {
    /// Requests that are running or waiting.
    pub requests: f64,
    /// Tokens that are still to be prefilled.
    pub prefill: f64,
}

/// What a gateway tells the gateways in front of it, in `x-sluicegate-load`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct LoadReport {
    pub load: BackendLoad,
    /// Set while it is holding sessions: the room in its engines' KV memory, less what those need. It may be negative.
    pub kv_room: Option<f64>,
}

/// The hash of a model's name.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct ModelId(pub u64);

impl ModelId {
    pub fn of(name: &str) -> Self {
        Self(xxh3_64(name.as_bytes()))
    }
}

/// A series of a known engine: its profile, its name without the engine's prefix, its labels and its value.
type KnownSeries<'a> = (&'static MetricsProfile, &'a str, &'a str, f64);

/// The gauges of each of an engine's `ranks`, or `None` for one that has none. With one rank, they are the whole engine's.
pub fn parse_rank_gauges(text: &str, ranks: usize) -> Vec<Option<EngineGauges>> {
    if ranks == 1 {
        return vec![parse_gauges(text)];
    }
    let by_label = series_by_rank(text);
    // One of several API servers labels its ranks as the whole deployment numbers them, and is asked for them from zero.
    let first = by_label.keys().next().copied().filter(|_| by_label.len() == ranks).unwrap_or(0);
    (0..ranks).map(|rank| sum_gauges(by_label.get(&first.checked_add(rank)?)?.iter().copied())).collect()
}

/// How many data-parallel ranks have request gauges.
pub fn count_ranks(text: &str) -> u32 {
    u32::try_from(series_by_rank(text).len()).unwrap_or(u32::MAX)
}

/// The request gauges, by the label of their rank.
fn series_by_rank(text: &str) -> BTreeMap<usize, Vec<KnownSeries<'_>>> {
    let mut by_label = BTreeMap::<_, Vec<_>>::new();
    for series @ (profile, name, labels, _) in known_series(text) {
        let is_gauge = name == profile.running || name == profile.waiting || profile.kv_use.contains(&name);
        if let Some(rank) = profile.rank_label.filter(|_| is_gauge).and_then(|name| label(labels, name)?.parse().ok()) {
            by_label.entry(rank).or_default().push(series);
        }
    }
    by_label
}

/// Sums the request gauges over all ranks, and takes the highest KV use. `None` if no gauge counts waiting requests.
pub fn parse_gauges(text: &str) -> Option<EngineGauges> {
    sum_gauges(known_series(text))
}

fn sum_gauges<'a>(series: impl Iterator<Item = KnownSeries<'a>>) -> Option<EngineGauges> {
    let (mut running, mut waiting, mut kv_use) = (GaugeSum::default(), GaugeSum::default(), 0.0f64);
    for (names, name, labels, value) in series {
        if name == names.running {
            running.add(labels, value);
        } else if name == names.waiting {
            waiting.add(labels, value);
        } else if names.kv_use.contains(&name) {
            kv_use = kv_use.max(value);
        }
    }
    Some(EngineGauges { running: running.get().unwrap_or(0), waiting: waiting.get()?, kv_use })
}

/// The tokens that the KV memory of all the engine's ranks holds. `None` if it does not say, or caches no prefixes.
pub fn parse_kv_capacity(text: &str) -> Option<f64> {
    let mut total = GaugeSum::default();
    for (profile, name, labels, value) in known_series(text) {
        match profile.kv_capacity {
            Some(CapacityMetric::Gauge(gauge)) if name == gauge => total.add(labels, value),
            Some(CapacityMetric::CacheConfig(info)) if name == info => {
                if label(labels, "enable_prefix_caching") == Some("False") {
                    return None;
                }
                let count = |name| label(labels, name)?.parse::<u32>().ok().map(f64::from);
                match count("kv_cache_size_tokens") {
                    Some(tokens) => total.add(labels, tokens),
                    // Each rank reports the blocks of all of them.
                    None => {
                        return Some(count("num_gpu_blocks")? * count("block_size")?).filter(|tokens| *tokens > 0.0);
                    }
                }
            }
            _ => {}
        }
    }
    total.get().filter(|tokens| *tokens > 0).map(f64::from)
}

/// The engine's progress counter, summed over its series. Only whether it has risen means anything.
pub fn parse_progress(text: &str) -> Option<f64> {
    let counters = known_series(text).filter(|(profile, name, ..)| *name == profile.progress);
    counters.map(|(.., value)| value).reduce(|sum, value| sum + value)
}

/// Whether the engine, or any of its ranks, says that it is asleep.
pub fn is_asleep(text: &str) -> bool {
    known_series(text).any(|(profile, name, labels, value)| {
        profile.awake.is_some_and(|(gauge, label)| name == gauge && labels.contains(label)) && value == 0.0
    })
}

fn known_series(text: &str) -> impl Iterator<Item = KnownSeries<'_>> {
    // Most of the text is histograms.
    text.lines().filter(|line| !line.contains("_bucket{")).filter_map(parse_series).filter_map(
        |(name, labels, value)| {
            // Where Prometheus has rewritten the names, the colon is an underscore.
            let (prefix, name) = name.split_once([':', '_'])?;
            Some((EngineProfile::by_identifier(prefix)?.metrics.as_ref()?, name, labels, value))
        },
    )
}

/// The LoRA adapters that the engine has on its GPU, or is loading.
pub fn parse_adapters(text: &str) -> Vec<ModelId> {
    let metrics = EngineProfile::ALL.into_iter().filter_map(|profile| profile.metrics.as_ref()?.adapters.as_ref());
    metrics.flat_map(|metric| adapter_names(text, metric)).map(ModelId::of).collect()
}

/// The adapters in the newest series of `metric`. Stale series stay in the text, and the value of each is its timestamp.
fn adapter_names<'a>(text: &'a str, metric: &'a AdapterMetric) -> impl Iterator<Item = &'a str> {
    let all = text.lines().filter(|line| line.contains(metric.name)).filter_map(parse_series);
    let labels = all.max_by(|a, b| a.2.total_cmp(&b.2)).map_or("", |(_, labels, _)| labels);
    let lists = metric.labels.iter().filter_map(move |name| label(labels, name));
    lists.flat_map(|list| list.split(',')).map(str::trim).filter(|name| !name.is_empty())
}

/// Splits a line into its name, labels and value. `None` unless the value is finite and not negative.
fn parse_series(line: &str) -> Option<(&str, &str, f64)> {
    let (name, rest) = line.split_at(line.find(['{', ' ', '\t'])?);
    // A label's value may hold spaces and braces, but the number and the timestamp after it cannot.
    let (labels, numbers) = rest.rsplit_once('}').unwrap_or(("", rest));
    let value: f64 = numbers.split_whitespace().next()?.parse().ok()?;
    (value.is_finite() && value >= 0.0).then_some((name, labels, value))
}

/// The sum of a gauge over an engine's ranks.
#[derive(Default)]
struct GaugeSum(Option<f64>);

impl GaugeSum {
    /// Adds a series, unless that would count requests twice: SGLang has a series for each priority beside their total,
    /// and may repeat all of them on each tensor-parallel rank.
    fn add(&mut self, labels: &str, value: f64) {
        let is_one_priority = label(labels, "priority").is_some_and(|priority| !priority.is_empty());
        let is_duplicate =
            label(labels, "dp_rank").is_none() && label(labels, "tp_rank").is_some_and(|rank| rank != "0");
        if !is_one_priority && !is_duplicate {
            *self.0.get_or_insert(0.0) += value;
        }
    }

    fn get(&self) -> Option<u32> {
        self.0.map(|total| u32::try_from(round_to_u64(total)).unwrap_or(u32::MAX))
    }
}

/// The value of the label `name`.
fn label<'a>(labels: &'a str, name: &str) -> Option<&'a str> {
    let mut starts = labels.match_indices(name).filter(|(at, _)| labels[..*at].trim_end().ends_with(['{', ',']));
    starts.find_map(|(at, _)| labels[at + name.len()..].strip_prefix("=\"")?.split('"').next())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn vllms_engines_are_summed() {
        let text = r#"# HELP vllm:num_requests_waiting 9
vllm:num_requests_running{engine="0",model_name="a} b"} 3.0
vllm:num_requests_running{engine="1",model_name="a} b"} 4.0 1700000000
vllm:num_requests_waiting{engine="0"} 1e1
vllm:num_requests_waiting_by_reason{reason="capacity"} 10.0
vllm:gpu_cache_usage_perc{engine="0"} 0.5
vllm:kv_cache_usage_perc{engine="1"} NaN"#;
        assert_eq!(parse_gauges(text), Some(EngineGauges { running: 7, waiting: 10, kv_use: 0.5 }));
    }

    #[test]
    fn sglangs_priorities_are_not_counted_twice() {
        let text = "sglang:num_queue_reqs{priority=\"\",tp_rank=\"0\"} 5\r\nsglang:num_queue_reqs{priority=\"1\",tp_rank=\"0\"} 5\r\n";
        assert_eq!(parse_gauges(text).unwrap().waiting, 5);
    }

    #[test]
    fn the_kv_capacity_is_that_of_all_ranks() {
        for captured in [
            include_str!("../../tests/gateway/captures/vllm/metrics.http"),
            include_str!("../../tests/gateway/captures/sglang/metrics.http"),
        ] {
            assert_eq!(parse_kv_capacity(captured), Some(65536.0));
        }
        let ranks = |series: &str| parse_kv_capacity(&[series.replace('N', "0"), series.replace('N', "1")].join("\n"));
        assert_eq!(ranks(r#"sglang:max_total_num_tokens{dp_rank="N",tp_rank="0"} 100"#), Some(200.0));
        assert_eq!(ranks(r#"sglang:max_total_num_tokens{tp_rank="N"} 100"#), Some(100.0));
        assert_eq!(ranks(r#"vllm:cache_config_info{engine="N",kv_cache_size_tokens="100"} 1"#), Some(200.0));
        assert_eq!(ranks(r#"vllm:cache_config_info{engine="N",block_size="16",num_gpu_blocks="10"} 1"#), Some(160.0));
        assert_eq!(ranks(r#"vllm:cache_config_info{enable_prefix_caching="False",kv_cache_size_tokens="9"} 1"#), None);
    }

    #[test]
    fn the_newest_series_names_the_adapters() {
        let text = r#"vllm:lora_requests_info{max_lora="2",running_lora_adapters="a,b",waiting_lora_adapters="c"} 1.8e9
vllm:lora_requests_info{max_lora="2",running_lora_adapters="old",waiting_lora_adapters=""} 1.7e9"#;
        assert_eq!(parse_adapters(text), ["a", "b", "c"].map(ModelId::of));
    }

    #[test]
    fn llama_cpp_has_no_labels_and_other_text_has_no_gauges() {
        let text = "llamacpp:requests_processing 2\nllamacpp:requests_deferred 1\n";
        assert_eq!(parse_gauges(text), Some(EngineGauges { running: 2, waiting: 1, kv_use: 0.0 }));
        assert_eq!(parse_gauges("<html> 200 </html>"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn whatever_is_read_is_in_range(text in r#"(vllm:(num_requests_waiting|kv_cache_usage_perc)[{}"=é, ]{0,6}(-1|inf|1e400|9e99|7)?\n){0,4}"#) {
            prop_assert!(parse_gauges(&text).is_none_or(|gauges| gauges.kv_use.is_finite() && gauges.kv_use >= 0.0));
        }
    }
}
