//! A policy in several files.

use std::fs;

use sluicegate::Policy;
use tempfile::TempDir;

use crate::support::*;

fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("teams")).unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

#[test]
fn a_mistake_is_found_in_its_own_file() {
    let main = ("policy.yaml", "include: teams/*.yaml\npools: {p: {backends: a}}\ntenants: {ops: {api_keys: o}}");
    for (text, expected) in [
        ("tenants:\n  b:\n    api_key: k", ["b.yaml:3", "did you mean `api_keys`"]),
        ("tenants:\n  a: {}", ["b.yaml:2", "a.yaml"]),
        ("tenants:\n  ops: {}", ["b.yaml:2", "already set in the main file"]),
        ("tenants:\n  b:\n    api_keys: o", ["b.yaml:3", "tenant `ops` has one of these keys"]),
        ("\nserver: {listen: 80}", ["b.yaml:2", "belongs in the main file"]),
        ("tenants: {b: [", ["b.yaml:", ""]),
    ] {
        let folder =
            folder(&[main, ("teams/a.yaml", "\u{feff}tenants:\r\n  a: {api_keys: a}\r\n"), ("teams/b.yaml", text)]);
        let error = Policy::from_file(folder.path().join("policy.yaml")).unwrap_err().to_string();
        assert!(expected.iter().all(|part| error.contains(part)), "{error}");
    }
}

#[test]
fn a_pattern_that_finds_nothing_cannot_open_the_gateway_to_all() {
    let folder = folder(&[("policy.yaml", "include: teams/*.yaml\npools: {p: {backends: a}}")]);
    assert!(Policy::from_file(folder.path().join("policy.yaml")).unwrap_err().to_string().contains("anyone may call"));
}

#[tokio::test]
async fn a_file_that_is_added_changed_or_removed_is_reloaded() {
    let main = format!(
        "include: teams/*.yaml\ntenants: {{}}\npools: {{p: {{backends: '{}'}}}}",
        Mock::new([Script::ok()]).listen().await
    );
    let folder = folder(&[("policy.yaml", &main), ("teams/key", "from-a-file\n")]);
    let serve = ["serve", "--listen", "0", "--admin", "0", "--policy"];
    let (gateway, team) =
        (Process::start(sluicegate(&serve).arg(folder.path().join("policy.yaml"))), folder.path().join("teams/a.yaml"));
    let status = async |key| gateway.chat(&chat("hi")).key(key).await.status;
    assert_eq!(status("first").await, 401);
    for (written, key) in [("first", "first"), ("'${file:key}'", "from-a-file")] {
        fs::write(&team, format!("tenants: {{a: {{api_keys: {written}}}}}")).unwrap();
        eventually(async || status(key).await == 200).await;
    }
    fs::remove_file(team).unwrap();
    eventually(async || status("from-a-file").await == 401).await;
}
