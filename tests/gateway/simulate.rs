//! `sluicegate simulate`

use std::fs;

use crate::support::*;

const TRACE: &str = r#"{"timestamp": 0, "input_length": 1500, "output_length": 11, "hash_ids": [0, 1, 2]}
{"timestamp": 5000, "input_length": 2000, "output_length": 11, "hash_ids": [0, 1, 2, 3]}
{"timestamp": 9000, "input_length": 500, "output_length": 11, "hash_ids": [4]}
"#;

/// What it prints, or its error.
fn simulate(flags: &str, files: &[(&str, &[u8])]) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let output = sluicegate(&["simulate"]).args(flags.split_whitespace()).current_dir(&folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn report(flags: &str, files: &[(&str, &[u8])]) -> Value {
    serde_json::from_str(&simulate(&format!("--format json {flags}"), files).unwrap()).unwrap()
}

#[test]
fn a_small_trace_gives_the_figures_that_follow_from_the_model() {
    let report = report("--trace t --prefill-rate 512 --decode-rate 10", &[("t", TRACE.as_bytes())]);
    let [affinity, _, round_robin] = [0, 1, 2].map(|index| &report["strategies"][index]);
    assert_eq!([&report["pooled_hit_rate"], &affinity["hit_rate"], &round_robin["hit_rate"]], [0.375, 0.375, 0.0]);
    assert_eq!(affinity["ttft_ms"], json!({"mean": 1666.7, "p50": 1000.0, "p95": 3000.0, "p99": 3000.0}));
    assert_eq!(round_robin["total_ms"]["p99"], 5000.0);

    for (format, lines) in [("csv", 4), ("text", 9)] {
        let printed = simulate(&format!("--trace t --format {format}"), &[("t", TRACE.as_bytes())]).unwrap();
        assert!(printed.lines().count() == lines && printed.contains("\nround_robin"), "{printed}");
    }
}

#[test]
fn a_trace_means_the_same_however_it_was_saved() {
    let marked = format!("\u{feff}{}", TRACE.replace('\n', "\r\n\r\n"));
    let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let unsorted = TRACE.lines().rev().collect::<Vec<_>>().join("\n");
    let expected = report("--trace t", &[("t", TRACE.as_bytes())]);
    for bytes in [marked.as_bytes(), &utf16, unsorted.as_bytes()] {
        assert_eq!(report("--trace t", &[("t", bytes)]), expected);
    }
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    for (from, to, expected) in [
        ("[4]}", "[4", "t:3: this line is not a JSON object"),
        ("5000", "-1", "t:2: `timestamp` must be a number"),
        (r#", "hash_ids": [4]"#, "", "t:3: `hash_ids` is missing"),
        ("[0, 1, 2, 3]", "[]", "t:2: `hash_ids` must be a list"),
        ("9000", "9e14", "milliseconds"),
        (TRACE, "\n", "t: has no requests"),
    ] {
        let error = simulate("--trace t", &[("t", TRACE.replace(from, to).as_bytes())]).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn the_policy_decides_what_is_refused() {
    let refused = |slo: &str| {
        let policy =
            format!("{{pools: {{p: {{backends: [a, '${{UNSET}}'], queue: {{max_wait: 1h}}}}}}, slo: {{{slo}}}}}");
        let report = report("--policy p --workload unshared --requests 200 --load 300%", &[("p", policy.as_bytes())]);
        assert_eq!(report["engines"], 2);
        report["strategies"][0]["refused"].as_u64().unwrap()
    };
    assert!(refused("") == 0 && refused("ttft: 3s") > 50);
}

#[test]
fn affinity_keeps_its_hits_over_several_sidecars_and_under_congestion() {
    for flags in ["--workload agents --cache-tokens 150k", "--workload documents --load 0.7 --cache-tokens 250k"] {
        for (sidecars, share) in [(1, 0.9), (4, 0.85)] {
            let report =
                report(&format!("{flags} --block-tokens 256 --seats 64 --requests 800 --sidecars {sidecars}"), &[]);
            let figure =
                |strategy: usize, pointer| report["strategies"][strategy].pointer(pointer).unwrap().as_f64().unwrap();
            assert!(figure(0, "/hit_rate") >= share * report["pooled_hit_rate"].as_f64().unwrap(), "{report}");
            assert!(figure(0, "/ttft_ms/mean") < 0.5 * figure(2, "/ttft_ms/mean"), "{report}");
        }
    }
}

/// A session of 40 turns, of about 100 blocks each.
fn session() -> String {
    let turn = |turn: u64| json!({"think_time": 2, "out": 4, "hash_ids": (0..100 + turn / 4).collect::<Vec<_>>()});
    let subagent = json!({"type": "subagent", "requests": [{"out": 0, "hash_ids": [1000, 1001]}]});
    json!({"block_size": 16, "requests": (0..40).map(turn).chain([subagent]).collect::<Vec<_>>()}).to_string()
}

#[test]
fn a_closed_loop_of_sessions_shows_what_admission_gains() {
    let turns = |sessions: u32| {
        let engine = "--engines 1 --cache-tokens 16k --prefill-rate 1000 --seats 64";
        let flags = format!("--trace . --sessions {sessions} --duration 5m --shared-tokens 64 {engine}");
        let marked = format!("\u{feff}{}", session());
        let report = report(&flags, &[("a.json", marked.as_bytes()), ("._a.json", b"\0"), ("README", b"text")]);
        [0, 1].map(|row| report["strategies"][row]["turns_per_min"].as_f64().unwrap())
    };
    let ([few, few_without], [many, many_without]) = (turns(2), turns(24));
    // A turn takes its pause of 2 s, and about a tenth of a second more.
    assert!(few == few_without && (54.0..60.0).contains(&few), "{few} {few_without}");
    assert!(many > 2.0 * many_without, "{many} {many_without}");
}

#[test]
fn a_mistake_in_a_folder_of_sessions_is_named() {
    for (flags, file, problem) in [
        ("", session(), "add --sessions"),
        ("--duration 1m --load 0.5", session(), "cannot be used with"),
        ("--max-pause 1s", session(), "--sessions"),
        ("--sessions 1 --duration 1s", session(), "no turn finished"),
        ("--sessions 2 --max-context 100", session(), "fits in --max-context"),
        ("--sessions 2", "{\"block_size\": 16,\n\"requests\": [{\"out\": []}]}".to_owned(), "at line 2"),
        ("--sessions 2", r#"{"block_size": 16, "requests": [{"out": 1}]}"#.to_owned(), "a.json: request 1: `hash_ids`"),
        ("--sessions 2", r#"{"block_size": 0, "requests": []}"#.to_owned(), "a.json: `block_size`"),
    ] {
        let error = simulate(&format!("--trace . {flags}"), &[("a.json", file.as_bytes())]).unwrap_err();
        assert!(error.contains(problem), "{error}");
    }
}

#[test]
fn a_split_lowers_the_time_per_token_of_long_prompts_and_not_of_long_answers() {
    let p99s = |flags: &str, files| {
        let report = report(&format!("--requests 300 --half-speed-at 64 --seats 128 --load 0.6 {flags}"), files);
        let [unified, split] = [&report["strategies"][0], &report["splits"][0]];
        assert_eq!([&report["engines"], &unified["prefill_engines"], &split["prefill_engines"]], [4, 0, 3]);
        assert!(split["handed_off"].as_f64() > Some(0.8), "{report}");
        [unified, split].map(|fleet| fleet["time_per_token_ms"]["p99"].as_f64().unwrap())
    };
    let policy = [("p", &b"pools: {p: {backends: a, prefill: {backends: [b, c, d]}}}"[..])];
    let [unified, split] = p99s("--workload unshared --policy p", &policy);
    assert!(split < unified / 2.0, "{split} against {unified}");
    let [unified, split] = p99s("--workload decode --engines 4 --prefill-engines 3", &policy);
    assert!(split > unified, "{split} against {unified}");
    let error = simulate("--workload decode --engines 4 --prefill-engines 4", &[]).unwrap_err();
    assert!(error.contains("none of the 4 --engines"), "{error}");
}
