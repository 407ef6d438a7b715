//! The time of a semantic lookup with 100,000 entries in one partition, and the memory that the model takes.
//!
//!     cargo bench --bench lookup

mod rig;

use std::time::{Duration, Instant};

use sluicegate::testing::SemanticHarness;
use tokio::time::sleep;

use self::rig::{Result, Server, quantile};

const ENTRIES: usize = 100_000;
const LOOKUPS: usize = 500;
const POOLS: &str = "pools: {p: {backends: '127.0.0.1:9'}}";
const VERBS: &str =
    "clean paint sell repair store measure wash ship rent hide lift weigh polish insure wrap move dry cool seal test";
const ADJECTIVES: &str =
    "red old wet tall cheap broken wooden narrow heavy rusty soft round dusty frozen bent loud rare plain thin warm";
const NOUNS: &str = "boat door chair lamp fence kettle ladder mirror piano rope table tent wheel window basket bench carpet clock drum engine gate helmet jacket oven pump";
const PLACES: &str = "garage kitchen garden cellar winter rain dark city desert attic";

/// Questions of one shape, whose sketches are as close to each other as real ones get.
fn subject(mut number: usize) -> String {
    let [verb, adjective, noun, place] = [VERBS, ADJECTIVES, NOUNS, PLACES].map(|list| {
        let words: Vec<_> = list.split(' ').collect();
        let word = words[number % words.len()];
        number /= words.len();
        word
    });
    format!("{verb} a {adjective} {noun} in the {place}")
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let policy =
        format!("{{{POOLS}, cache: {{exact: {{max_size: 256MiB}}, semantic: {{mode: serve, timeout: 10s}}}}}}");
    let harness = SemanticHarness::start(&policy.parse()?).await?;
    (0..ENTRIES).for_each(|number| harness.store(0, &format!("How do I {}?", subject(number))));
    println!("{} entries; {LOOKUPS} lookups of each kind, in ms\n{:48} hits  median     p99", harness.entries(), "");

    for (name, ending) in
        [("a hit whose stored question was never embedded", "?"), ("a hit", ", please?"), ("a near miss", " at night?")]
    {
        let (mut times, mut hits) = (Vec::new(), 0);
        for number in (0..ENTRIES).step_by(ENTRIES / LOOKUPS - 1).take(LOOKUPS) {
            let (question, started) = (format!("How can I {}{ending}", subject(number)), Instant::now());
            hits += usize::from(harness.hits(0, &question).await);
            times.push(started.elapsed().as_secs_f64() * 1e3);
        }
        println!("{name:48} {hits:4} {:7.2} {:7.2}", quantile(times.clone(), 0.5), quantile(times, 0.99));
    }

    println!("\nResident memory with the cache empty, in MiB");
    for cache in ["{}", "{exact: {}}", "{semantic: {mode: serve}}"] {
        let gateway = Server::gateway(&format!("{{{POOLS}, cache: {cache}}}"))?;
        sleep(Duration::from_secs(3)).await;
        println!("{cache:28} {:6.1}", gateway.resident_memory()?);
    }
    Ok(())
}
