//! `telemetry.record`, and its replay by `simulate`.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use crate::support::*;

fn policy(path: &Path, settings: &str) -> String {
    format!("{{pools: {{p: {{backends: a}}}}, telemetry: {{record: {{path: {}, {settings}}}}}}}", path.display())
}

/// Three turns of a conversation, and a request that shares nothing with them.
async fn converse(gate: &Gate) {
    let mut messages = vec![text("secret", 256), text("private", 256)];
    for turn in 0..3 {
        assert_eq!(gate.post(CHAT, &talk(&messages)).await.status, 200);
        messages.extend([text(turn, 64), text(turn, 192)]);
    }
    assert_eq!(gate.post(CHAT, &talk(&[text("other", 256), text("other", 256)])).await.status, 200);
    gate.core.drain_log();
}

fn replay(path: &Path) -> Result<Value, String> {
    let output = sluicegate(&["simulate", "--format", "json", "--trace"]).arg(path).output().unwrap();
    let report = serde_json::from_slice(&output.stdout);
    report.map_err(|_| String::from_utf8(output.stderr).unwrap())
}

fn assert_is_the_conversation(path: &Path) {
    let report = replay(path).unwrap();
    // Of 512 + 768 + 1,024 + 512 tokens, 512 + 768 had been sent before.
    let hit_rate = report["pooled_hit_rate"].as_f64().unwrap();
    assert!(report["requests"] == 4 && (hit_rate - 1280.0 / 2816.0).abs() < 0.03, "{report}");
}

#[tokio::test(start_paused = true)]
async fn a_recording_has_no_text_and_replays_with_the_same_prefixes() {
    let folder = tempfile::tempdir().unwrap();
    let mut first_hashes = Vec::new();
    for name in ["one", "another"] {
        let path = folder.path().join(name);
        converse(&simulated("", &policy(&path, "")).await.0).await;
        let text = fs::read_to_string(&path).unwrap();
        assert!(["secret", "private", "word"].iter().all(|word| !text.contains(word)), "{text}");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert_is_the_conversation(&path);
        first_hashes.push(serde_json::from_str::<Value>(text.lines().next().unwrap()).unwrap()["chunks"][0].take());
    }
    assert!(first_hashes[0][0] == first_hashes[1][0] && first_hashes[0][1] != first_hashes[1][1], "{first_hashes:?}");
}

#[test]
fn format_1_opens_and_a_bad_row_is_named_by_its_line() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/recording-v1.jsonl");
    assert_is_the_conversation(&fixture);
    let (rows, file) = (fs::read_to_string(fixture).unwrap(), tempfile::NamedTempFile::new().unwrap());
    for (row, problem) in [
        (r#"{"version":2}"#, ":5: `version` must be 1"),
        (r#"{"version":1,"timestamp":0,"pool":"p","output_length":1,"chunks":[]}"#, ":5: `chunks` must be"),
        (r#"{"version":1,"pool":"p","output_length":1,"chunks":[[1,1]]}"#, ":5: missing field `timestamp`"),
        (r#"{"version":1,"times"#, ":5: this row of a recording is cut off"),
    ] {
        fs::write(&file, format!("{rows}{row}")).unwrap();
        assert!(replay(file.path()).is_err_and(|error| error.contains(problem)), "{:?}", replay(file.path()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_file_loses_whole_rows_and_no_request() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (gate, _engine) = simulated("", &policy(file.path(), "max_size: 4KiB")).await;
    for _ in 0..4 {
        converse(&gate).await;
    }
    let telemetry = gate.status().await["telemetry"].take();
    let kept = replay(file.path()).unwrap()["requests"].as_u64().unwrap();
    assert_eq!(kept + telemetry["dropped_recording_rows"].as_u64().unwrap(), 16);
    assert!(
        fs::metadata(&file).unwrap().len() <= 4096 && telemetry["recording_problem"].to_string().contains("`max_size`")
    );
}

#[tokio::test(start_paused = true)]
async fn a_reload_starts_it_and_another_kind_of_file_is_left_alone_until_it_is_removed() {
    let (gate, _engine) = simulated("", "pools: {p: {backends: a}}").await;
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "notes").unwrap();
    gate.core.reload(&policy(file.path(), ""));
    converse(&gate).await;
    assert!(gate.status().await["telemetry"]["recording_problem"].as_str().unwrap().contains("is not a recording"));
    assert_eq!(fs::read_to_string(&file).unwrap(), "notes");

    fs::remove_file(&file).unwrap();
    converse(&gate).await;
    assert_is_the_conversation(file.path());
}
