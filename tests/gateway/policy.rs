//! Policy files as people write and save them.

use std::{fs, path::Path};

use sluicegate::Policy;

use crate::support::*;

const CLEAN: &str = "\
# Für alle
pools:
  llama:
    models: [\"llama-*\"]
    backends: [http://gpu-1:8000]
    routing: least_loaded
    concurrency: 8
    timeouts: {idle: 90s}
    retry: {budget: 0.1}
";

fn read(bytes: &[u8]) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("policy.yaml");
    fs::write(&path, bytes).unwrap();
    let prefix = format!("{}/", folder.path().display());
    Policy::from_file(path).map(|policy| format!("{policy:?}")).map_err(|error| error.to_string().replace(&prefix, ""))
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
    let marked = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"));
    let latin1 = CLEAN.chars().map(|c| u8::try_from(c).unwrap()).collect();
    let expected = read(CLEAN.as_bytes()).unwrap();
    for bytes in [
        marked.clone().into_bytes(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(CLEAN, u16::to_le_bytes),
        CLEAN.replace('\n', "\r").into_bytes(),
        format!("---\n{CLEAN}...\n---\n").into_bytes(),
        latin1,
    ] {
        assert_eq!(read(&bytes).unwrap(), expected);
    }
}

#[test]
fn a_policy_means_the_same_however_it_was_written() {
    let expected = read(CLEAN.as_bytes()).unwrap();
    for text in [
        "{\n\t\"$schema\": \"x\", \"version\": 1, \"pools\": {\"llama\": {\"models\": [\"llama-*\"], \"backends\": [{\"url\": \"gpu-1:8000\"}],\n\t\"routing\": \"least_loaded\", \"concurrency\": 8, \"timeouts\": {\"idle\": \"90s\"}, \"retry\": {\"budget\": 0.1}}}}",
        "server:\nlimits:\npools: {llama: {models: llama-*, backends: gpu-1:8000/v1/, routing: Least-Loaded, concurrency: '8', queue: , timeouts: {idle: 1.5 Minutes}, retry: {budget: 10%}, trust_callers: No}}",
        "x-a: &a {concurrency: 8, routing: round_robin}\nx-b: &b {concurrency: 1, timeouts: {idle: 1m30s}}\npools: {llama: {<<: [*a, *b], routing: least_loaded, models: llama-*, backends: gpu-1:8000, retry: {budget: .1}}}",
        &CLEAN.replace("concurrency: 8", "concurrency: ${SLUICEGATE_TEST_UNSET:-8}"),
    ] {
        assert_eq!(read(text.as_bytes()).unwrap(), expected, "{text}");
    }
}

#[test]
fn a_mistake_is_named_by_its_file_line_and_key() {
    for (from, to, expected) in [
        ("concurrency", "concurency", ":7: pools.llama: unknown key `concurency`; did you mean `concurrency`?"),
        (
            "least_loaded",
            "least_load",
            ":6: pools.llama.routing: unknown choice `least_load`; did you mean `least_loaded`?",
        ),
        ("90s", "90", ":8: pools.llama.timeouts.idle: `90` needs a unit, such as `90s` or `90ms`"),
        ("0.1", "20", ":9: pools.llama.retry.budget: `20` is not a share from 0 to 1"),
        (": 8\n", ": 0\n", ":7: pools.llama.concurrency: `0` is not"),
        (": 8\n", ":\n", ":7: pools.llama.concurrency: expected"),
        ("{idle: 90s}", "90s", ":8: pools.llama.timeouts: expected a section"),
        (
            "[http://gpu-1:8000]",
            "\n      - gpu-1:8000\n      - gpu-2:80000",
            ":7: pools.llama.backends: `gpu-2:80000` is not",
        ),
        (
            "[http://gpu-1:8000]",
            "[gpu-1:8000, gpu-1:8000/]",
            ":5: pools.llama.backends: http://gpu-1:8000 is listed twice",
        ),
        ("    backends: [http://gpu-1:8000]\n", "", ":3: pools.llama.backends: needs at least one address"),
        ("    routing", "    concurrency: 1\n    routing", ":8: `concurrency` is already set on line 6"),
        ("    routing", "\trouting", "indent with spaces"),
        ("[\"llama-*\"]", "[*]", "needs quotes"),
        (
            "90s",
            "\"${SLUICEGATE_TEST_UNSET}\"",
            ":8: pools.llama.timeouts.idle: the variable SLUICEGATE_TEST_UNSET is not set",
        ),
        ("pools:", "version: 2\npools:", ":2: version: this release reads version 1"),
        ("pools:", "aliases: {big: qwen}\npools:", ":2: aliases.big: no pool serves `qwen`"),
        (
            "pools:",
            "telemetry: {otlp_endpoint: jaeger:4317}\npools:",
            ":2: telemetry.otlp_endpoint: `jaeger:4317` is for OTLP over gRPC",
        ),
        (
            "pools:",
            "pools:\n  other: {backends: a, models: llama-*}",
            ":5: pools.llama.models: pool `other` already serves `llama-*`",
        ),
        ("pools:", "identity: {}\npools:", ":2: identity: needs `tenants`"),
        ("pools:", "identity: {trusted_from: 10.0.0.0/33}\npools:", ":2: identity.trusted_from: `10.0.0.0/33` is not"),
        (
            "pools:",
            "tenants: {a: {pools: lama}}\npools:",
            ":2: tenants.a.pools: unknown pool `lama`; did you mean `llama`?",
        ),
        (
            "pools:",
            "tenants: {a: {api_keys: k}, b: {api_keys: k}}\npools:",
            ":2: tenants.b.api_keys: tenant `a` has one",
        ),
        ("pools:", "tenants: {a: {api_keys: 'sha256:12'}}\npools:", "64 hexadecimal digits"),
        ("retry: {budget: 0.1}", "api_key: $KEY", "needs braces"),
        (CLEAN, "", ": `pools` is missing"),
    ] {
        let error = read(CLEAN.replace(from, to).as_bytes()).unwrap_err();
        assert!(error.starts_with("policy.yaml:") && error.contains(expected), "{error}");
    }
}

#[test]
fn a_hostile_file_is_refused_quickly() {
    let laughs = (1..30).map(|level| format!("x-{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(9)));
    let laughs = laughs.fold("x-0: &a0 lol\n".to_owned(), |text, line| text + &line);
    assert!(read(laughs.as_bytes()).unwrap_err().contains("too large"));
    assert!(read("- ".repeat(100_000).as_bytes()).unwrap_err().contains("too deep"));
    assert!(Policy::from_file("/dev/zero").unwrap_err().to_string().contains("larger than 16 MiB"));
}

#[tokio::test]
async fn variables_and_files_fill_values_and_never_structure() {
    let mock = Mock::new([Script::ok()]);
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("key"), "\u{feff}007\r\n").unwrap();
    let policy = "pools:\n  p:\n    backends: ${ENGINE}\n    api_key: ${file:key}-${TAIL}-$${KEPT}\n";
    fs::write(folder.path().join("policy.yaml"), policy).unwrap();
    let mut command = sluicegate(&["serve", "--listen", "0", "--admin", "0", "--policy"]);
    command
        .arg(folder.path().join("policy.yaml"))
        .env("ENGINE", mock.listen().await.to_string())
        .env("TAIL", "x, y: [z] # ${ENGINE}");
    Process::start(&mut command).chat(&chat("hi")).await;
    assert_eq!(mock.last().header("authorization"), Some("Bearer 007-x, y: [z] # ${ENGINE}-${KEPT}"));
}

#[test]
fn the_shipped_policies_are_valid_and_the_schema_is_current() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("policies");
    let files = fs::read_dir(&folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|it| it == "yaml"));
    let checked = sluicegate(&["check", "--no-env"]).args(files).output().unwrap();
    assert!(checked.status.success(), "{checked:?}");

    // kustomize reads no file outside a component.
    for name in ["client-sidecar", "engine-sidecar"] {
        let copy = fs::read_to_string(folder.join(format!("../deploy/components/{name}/policy.yaml"))).unwrap();
        assert_eq!(fs::read_to_string(folder.join(format!("{name}.yaml"))).unwrap().split_once('\n').unwrap().1, copy);
    }

    let schema = sluicegate(&["schema"]).output().unwrap().stdout;
    assert!(schema == fs::read(folder.join("schema.json")).unwrap(), "run: cargo run -- schema > policies/schema.json");
}

#[test]
fn every_mistake_is_named_at_once_and_none_that_only_follows_from_another() {
    let text = "\
pools:
  a:
    backend: [{url: gpu-1:80000}]
    timeouts: 90s
    concurrency: lots
    models: x
  b:
    backends: ${SLUICEGATE_TEST_UNSET}
    fallback: [{pool: c}, {model: x}]
    colour: red
  d: {backends: [g, g], models: y, fallback: {pool: e}}
tenants:
  t: {api_keys: k, pools: [z], subjects: s}
jwt: {issuer: https://login.example.com}
server: {tls: {cert: absent.pem, key: absent.key}}
";
    let error = read(text.as_bytes()).unwrap_err();
    let expected = [
        "3: pools.a: unknown key `backend`",
        "3: pools.a.backends.url: `gpu-1:80000` is not",
        "4: pools.a.timeouts: expected a section",
        "5: pools.a.concurrency: `lots` is not",
        "8: pools.b.backends: the variable",
        "9: pools.b.fallback: `pool` is missing",
        "10: pools.b: unknown key `colour`",
        "11: pools.d.backends: http://g is listed twice",
        "11: pools.d.fallback: unknown pool `e`",
        "13: tenants.t.pools: unknown pool `z`",
        "14: jwt: `audience` is missing",
        "15: server.tls.cert:",
    ];
    assert_eq!(error.lines().count(), expected.len(), "{error}");
    assert!(
        error.lines().zip(expected).all(|(line, start)| line.starts_with(&format!("policy.yaml:{start}"))),
        "{error}"
    );

    // A value is not quoted under a key that was only guessed.
    let guessed = "{server: {admin_password: sk-secret}, pools: {p: {backends: a, engine_key: sk-secret, provider_key: sk-secret}}}";
    let error = read(guessed.as_bytes()).unwrap_err();
    assert!(error.lines().count() == 3 && !error.contains("sk-secret"), "{error}");

    let many = (0..1000).fold("pools:\n".to_owned(), |text, pool| text + &format!("  p{pool}: 5\n"));
    let error = read(many.as_bytes()).unwrap_err();
    assert!(error.lines().count() == 51 && error.ends_with("there may be more"), "{error}");
}

#[test]
fn what_can_never_work_gets_a_warning() {
    let warnings = |text: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        let output = sluicegate(&["check"]).arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    let pools = "pools: {p: {backends: a, models: llama}, q: {backends: b, models: qwen}}";
    for (sections, expected) in [
        ("tenants: {t: {}}", "tenants.t: nobody can call as this tenant; give it"),
        ("identity: {}, tenants: {t: {api_keys: []}}", "tenants.t: nobody can call"),
        ("tenants: {t: {api_keys: k, models: lama}}", "no pool serves `lama`; did you mean `llama`?"),
        ("tenants: {u: {api_keys: j}, t: {api_keys: k, models: qwen, pools: p}}", "`qwen` is served by pool `q`"),
        ("tenants: {t: {api_keys: k, pools: p}}", "pools.q: no tenant has it"),
        ("tenants: {t: {api_keys: k}}, jwt: {issuer: kubernetes, audience: a}", "every token is refused"),
        ("slo: {ttft: 2s, total: 1s}", "slo: `ttft` is above `total`"),
        ("slo: {itl: 2s, total: 1s}", "slo: `itl` is above `total`"),
        ("tenants: {}", "tenants: is empty, so nobody may call"),
        ("server: {data_dir: /dev/null}", "server.data_dir: /dev/null is not a folder"),
        ("server: {max_body: 1GiB}", "above `max_buffered`"),
        ("telemetry: {record: {path: /no/such/folder/a}}", "there is no folder /no/such/folder"),
    ] {
        let found = warnings(&format!("{{{pools}, {sections}}}"));
        assert!(found.lines().count() == 1 && found.contains(expected), "{sections}: {found}");
    }
    for (settings, expected) in [
        ("queue: {max_wait: {batch: 1h}}", "queue.max_wait.batch: 1h is never reached"),
        ("queue: {max_wait: 1m}, timeouts: {total: 10s}", "queue.max_wait: 1m is never reached"),
        ("timeouts: {first_token: 1m, total: 30s}", "timeouts.first_token: 1m is never reached"),
        ("cordon: [a]", "pools.p.cordon: has every backend"),
        ("retry: {attempts: 1, hedge_after: p95}", "nothing is ever hedged"),
    ] {
        let found = warnings(&format!("pools: {{p: {{backends: a, {settings}}}}}"));
        assert!(found.lines().count() == 1 && found.contains(expected), "{settings}: {found}");
    }
    let sound = "aliases: {'gpt-*': llama}, identity: {}, tenants: {t: {models: [gpt-5, 'qw*', 'llama:lora']}}";
    assert_eq!(warnings(&format!("{{{pools}, {sound}}}")), "");
    assert_eq!(warnings("pools: {p: {backends: a, timeouts: {total: 10s}, queue: {max_wait: {batch: 2s}}}}"), "");
}
