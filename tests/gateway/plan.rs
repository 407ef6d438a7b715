//! `sluicegate plan`

use std::fs;

use crate::support::*;

const CHAT: &str = "--input-tokens 1024 --output-tokens 256 --prefill-rate 4500 --decode-rate 85";
/// It takes a second, of which a fifth is prefill.
const SECOND: &str = "--input-tokens 200 --output-tokens 80 --prefill-rate 1k --decode-rate 100/s";

fn run(flags: &str) -> Result<String, String> {
    outcome(&sluicegate(&["plan"]).args(flags.split_whitespace()).output().unwrap())
}

#[track_caller]
fn expect(flags: &str, expected: &Value) {
    let plan: Value = serde_json::from_str(&run(&format!("{flags} --format json")).unwrap()).unwrap();
    for (place, expected) in expected.as_object().unwrap() {
        let found = plan.pointer(&format!("/{place}")).unwrap();
        let is_near = found.as_f64().zip(expected.as_f64()).is_some_and(|(a, b)| (a - b).abs() <= 2e-4 * b);
        assert!(is_near || found == expected, "{flags}: {place} is {found}, and not {expected}");
    }
}

#[test]
fn a_chat_is_bound_by_decoding() {
    let text = run(CHAT).unwrap();
    assert!(["estimate", "227.6", "3,011.8"].iter().all(|words| text.contains(words)), "{text}");
    expect(
        CHAT,
        &json!({"prefill_ms": 227.6, "decode_ms": 3011.8, "bottleneck": "decode", "queue_ms": 0, "ttft_ms": 227.6, "total_ms": 3239.3}),
    );
}

#[test]
fn generation_and_waits_are_adjusted_for() {
    for (flags, expected) in [
        ("--early-stop 25% --cached 0.5", json!({"decode_ms": 600, "prefill_ms": 100})),
        ("--beams 3 --beam-cost 25% --structured-cost 10%", json!({"decode_ms": 1320})),
        ("--draft-length 3 --acceptance 0.5 --draft-cost 10%", json!({"decode_ms": 800.0 * 1.3 / 1.875})),
        ("--draft-length 3 --acceptance 100%", json!({"decode_ms": 200})),
        ("--network 20ms --tokenize 5ms --batch-wait 10ms", json!({"ttft_ms": 235, "total_ms": 1035, "capacity": 1})),
        (
            "--cold-start 1m --cold-start-probability 2%",
            json!({"ttft_ms": 1400, "bottleneck": "cold_start", "percentiles/ttft_ms/p95": 200, "percentiles/ttft_ms/p99": 60_200}),
        ),
    ] {
        expect(&format!("{SECOND} {flags}"), &expected);
    }
}

#[test]
fn the_queue_follows_erlang_c_and_an_unstable_one_is_a_result() {
    for (flags, expected) in [
        (
            "--arrival-rate 480/min --replicas 2 --slots 5 --slo-ttft 1s",
            // At p95 the wait is ln(0.4092 / 0.05) / 2 s. With 15 slots, under 5% wait at all.
            json!({"utilization": 0.8, "wait_probability": 0.40918, "queue_ms": 204.6, "percentiles/queue_ms/p95": 1051.1, "slo/ttft/met": false, "replicas_needed": 4}),
        ),
        (
            "--arrival-rate 1",
            json!({"stable": false, "queue_ms": null, "bottleneck": "queue", "wait_probability": 1, "replicas_needed": 3}),
        ),
        ("--arrival-rate 1 --peak-rate 80 --slots 10", json!({"replicas_needed": 11})),
        ("--arrival-rate 99900 --slots 100k", json!({"stable": true, "utilization": 0.999})),
        ("--slo-total 900ms", json!({"replicas_needed": null})),
    ] {
        expect(&format!("{SECOND} {flags}"), &expected);
    }
}

#[test]
fn other_modes_add_their_own_phases() {
    for (flags, expected) in [
        (
            "--mode vision --items 4 --item-rate 40 --item-size 1MB --bandwidth 80Mbps",
            json!({"total_ms": 500, "bottleneck": "transfer"}),
        ),
        ("--mode speech --items 60 --item-rate 30", json!({"total_ms": 2000, "bottleneck": "compute"})),
        ("--mode Embedding --items 32 --input-tokens 100 --prefill-rate 64k", json!({"total_ms": 50})),
        (&format!("--mode batch --items 100 {SECOND}"), json!({"total_ms": 100_000})),
        (
            "--mode pipeline --stages search=40ms|lookup=250ms,answer=0.2s",
            json!({"total_ms": 450, "bottleneck": "lookup"}),
        ),
    ] {
        expect(flags, &expected);
    }
}

#[test]
fn presets_give_rates_memory_and_cost() {
    let flags = "--hardware 80gb --input-tokens 900 --output-tokens 100 --slots 10 --price 3.6 --arrival-rate 1";
    // A token takes 2 × 32 × 8 × 128 × 2 bytes of KV cache.
    let (memory, decode) = (
        json!({"memory/weights_gb": 16, "memory/kv_cache_gb": 1.311, "memory/most_slots": 488}),
        1.0 / ((16e9 + 9500.0 * 131_072.0) / 1.4e12 + 9.0 * 9.0 / 9687.5),
    );
    expect(&format!("--model 8B {flags}"), &memory);
    expect(
        &format!("--model 8b {flags}"),
        &json!({"prefill_rate": 9687.5, "decode_rate": decode, "cost/per_request": 0.001, "cost/per_million_tokens": 1}),
    );
    // However many slots there are, the GPU reads only 2.4 such prompts a second.
    for output in [0, 50] {
        let flags = format!(
            "--model 8b --hardware 80gb --input-tokens 4000 --output-tokens {output} --slots 64 --arrival-rate 2.5"
        );
        expect(&flags, &json!({"stable": false}));
    }
    expect(&format!("--model 70b {flags}"), &json!({"memory/fits": false}));
    expect(
        &format!("--model 70b --precision int4 --activations 2GB {flags}"),
        &json!({"memory/fits": true, "memory/total_gb": 40.28}),
    );
    expect(&format!("--model moe-30b --gpus 2 {flags}"), &json!({"prefill_rate": 51_666.7, "cost/per_hour": 7.2}));
}

#[test]
fn samples_set_the_time_in_a_slot_and_its_spread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "\u{feff}latency (ms)\r\n1000\r\n3000 ms\r\n").unwrap();
    for samples in [file.path().to_str().unwrap(), "1000,3000", "latency_s;1;3", "1s;3000ms"] {
        expect(&format!("{SECOND} --samples {samples}"), &json!({"prefill_ms": 400, "percentiles/total_ms/p99": 3000}));
        // Pollaczek and Khinchine: λ E[S²] / 2(1 − ρ).
        expect(&format!("--samples {samples} --arrival-rate 0.25"), &json!({"queue_ms": 1250}));
    }
}

#[test]
fn a_file_is_beaten_by_flags_and_its_text_cannot_become_a_formula() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let stages = "stages:\n- {name: '=cmd(),x', time: 1s}\n- parallel: [{name: a, time: 10ms}, b=30ms]\n";
    fs::write(&file, format!("mode: custom\narrival-rate: 5\n{stages}")).unwrap();
    let flags = format!("{} --arrival-rate 0", file.path().display());
    expect(&flags, &json!({"total_ms": 1030, "phases/1/name": "b"}));
    let csv = run(&format!("{flags} --format csv")).unwrap();
    assert!(csv.starts_with("estimated,mode,prefill_ms,") && csv.matches(",\"'=cmd(),x\",").count() == 2, "{csv}");
    fs::write(&file, "slots: 2\ndecode_rat: 5\n").unwrap();
    assert!(run(&flags).unwrap_err().contains(":2: unknown key `decode_rat`; did you mean `decode_rate`?"));
}

#[test]
fn impossible_input_names_its_field() {
    for wrong in [
        "--slots 0",
        "--slots 200M",
        "--arrival-rate -1",
        "--arrival-rate NaN",
        "--peak-rate inf",
        "--cached 1.5",
        "--network 20",
        "--model 9b",
        "--items 3",
        "--stages a=1s",
        "--samples 1,x",
        "--parameters 70",
        "--memory 80 --model 8b",
        "--peak-rate 1 --arrival-rate 2",
        "--samples 1,200",
        "--samples 0;0",
        "--max-utilization 0",
        "--active-parameters 9B --parameters 8B",
    ] {
        let (error, flag) = (run(&format!("{CHAT} {wrong}")).unwrap_err(), wrong.split(' ').next().unwrap());
        assert!(error.contains(flag) && error.contains(&flag[2..].replace('-', "_")), "{wrong}: {error}");
    }
    for (flags, field) in [
        ("", "input_tokens"),
        ("--input-tokens 5", "prefill_rate"),
        ("--output-tokens 5 --decode-rate 0", "decode_rate"),
    ] {
        assert!(run(flags).unwrap_err().starts_with(&format!("error: {field}: ")));
    }
}

#[test]
fn numbers_may_have_thousands_separators() {
    expect(
        "--input-tokens 1,024 --prefill-rate 4,500/s --arrival-rate 1,200/h",
        &json!({"prefill_ms": 227.6, "utilization": 0.07585}),
    );
    for ambiguous in ["--input-tokens 1,5", "--input-tokens 10,24", "--input-tokens 0,125"] {
        assert!(run(&format!("{ambiguous} --prefill-rate 1k")).unwrap_err().contains("input_tokens"), "{ambiguous}");
    }
}

#[test]
fn an_input_without_its_usual_effect_gets_a_caution() {
    let text = run(&format!("{CHAT} --model 8b --hardware 80gb --slots 64 --kv-tokens 12,800")).unwrap();
    assert!(
        text.contains("the model and the hardware change no time") && text.contains("holds 10 requests of 1,280"),
        "{text}"
    );
    expect(CHAT, &json!({"cautions": []}));
    assert!(run(&format!("{CHAT} --kv-tokens 1000")).unwrap_err().contains("does not hold one request"));
}
