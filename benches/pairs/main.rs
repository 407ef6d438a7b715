//! Recall and false hits of the semantic cache on labelled pairs of prompts, beside plain thresholds.
//!
//! Each file has JSON Lines with `a`, `b`, `same`, and optionally the `set` that a pair is counted in. `a` is
//! stored and `b` is asked. `--errors` lists the pairs that each setting gets wrong, `--no-thresholds` spares the time
//! of embedding every prompt, and `--model=NAME` takes another model.
//!
//!     cargo bench --bench pairs -- FILE...

use std::{error::Error, fs};

use indexmap::IndexMap;
use serde::Deserialize;
use sluicegate::testing::SemanticHarness;

const LEVELS: [&str; 2] = ["strict", "relaxed"];
const THRESHOLDS: [f32; 2] = [0.8, 0.95];

#[derive(Deserialize)]
struct Pair {
    a: String,
    b: String,
    same: bool,
    #[serde(default)]
    set: String,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let (flags, files): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|argument| argument.starts_with("--"));
    let has = |flag: &str| flags.iter().any(|given| given == flag);
    let model = flags.iter().find_map(|flag| flag.strip_prefix("--model=")).unwrap_or_default();
    let mut harnesses = Vec::new();
    for level in LEVELS {
        let semantic = format!("{{mode: serve, match: {level}, timeout: 10s, model: '{model}'}}");
        harnesses.push(
            SemanticHarness::start(
                &format!("{{pools: {{p: {{backends: a}}}}, cache: {{semantic: {semantic}}}}}").parse()?,
            )
            .await?,
        );
    }

    let mut context = 0;
    for file in if files.is_empty() { vec!["benches/pairs/held-back.jsonl".to_owned()] } else { files } {
        let mut sets: IndexMap<(String, bool), (u32, [u32; 4])> = IndexMap::new();
        for pair in read(&file)? {
            context += 1;
            let mut hits = Vec::new();
            for harness in &harnesses {
                harness.store(context, &pair.a);
                hits.push(harness.hits(context, &pair.b).await);
            }
            if has("--errors") && hits != [pair.same; 2] {
                println!("{} {hits:?}: {:?} | {:?}", if pair.same { "missed" } else { "FALSE HIT" }, pair.a, pair.b);
            }
            if !has("--no-thresholds") {
                let similarity = harnesses[0].similarity(&pair.a, &pair.b).await;
                hits.extend(THRESHOLDS.map(|least| similarity >= Some(least)));
            }
            let (pairs, counts) = sets.entry((pair.set, pair.same)).or_default();
            *pairs += 1;
            counts.iter_mut().zip(hits).for_each(|(count, hit)| *count += u32::from(hit));
        }
        let columns = &["strict", "relaxed", "cos ≥ 0.8", "cos ≥ 0.95"][..if has("--no-thresholds") { 2 } else { 4 }];
        println!(
            "{file}\n{:24} pairs{}",
            "",
            columns.iter().map(|name| format!("{name:>12}")).collect::<Vec<_>>().concat()
        );
        for ((set, same), (pairs, counts)) in sets.sorted_by(|a, _, b, _| b.1.cmp(&a.1)) {
            let shares = counts[..columns.len()]
                .iter()
                .map(|count| format!("{:11.1}%", 100.0 * f64::from(*count) / f64::from(pairs)));
            println!(
                "{:11} {set:12} {pairs:5}{}",
                if same { "recall" } else { "false hits" },
                shares.collect::<String>()
            );
        }
    }
    Ok(())
}

fn read(file: &str) -> Result<Vec<Pair>, String> {
    let text = fs::read_to_string(file).map_err(|error| format!("{file}: {error}"))?;
    let lines = text.trim_start_matches('\u{feff}').lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
    lines
        .map(|(at, line)| serde_json::from_str(line).map_err(|error| format!("{file}, line {}: {error}", at + 1)))
        .collect()
}
