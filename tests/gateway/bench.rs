//! `sluicegate bench`, as a command. Its times are tested beside its code, in virtual time.

use std::fs;

use crate::support::*;

/// Its output, or its error.
async fn bench(mock: &Mock, args: &[&str]) -> Result<String, String> {
    let mut command =
        sluicegate(&["bench", &format!("http://{}/v1", mock.listen().await), "--concurrency", "1", "--requests", "1"]);
    command.args(args);
    outcome(&tokio::task::spawn_blocking(move || command.output().unwrap()).await.unwrap())
}

fn engine() -> Mock {
    Mock::new([Script::events().send(delta("a")).sleep(ms(2)).send(delta("b")).send(STOP).send(USAGE).send(DONE)])
}

#[tokio::test]
async fn prompts_are_read_as_people_save_them() {
    let folder = tempfile::tempdir().unwrap();
    let utf16: Vec<u8> =
        "\u{feff}id\tPrompt\r\n1\tone, é\r\n2\ttwo\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files: [(&str, &[u8]); 10] = [
        ("b.json", r#"{"prompts": ["one, é", {"instruction": "two", "input": ""}]}"#.as_bytes()),
        ("b.jsonl", r#"[{"role": "user", "content": "one, é"}] "two""#.as_bytes()),
        ("a.txt", "\u{feff}one, é\r\n\r\n  two\r\n".as_bytes()),
        ("a.csv", "id,prompt\n1,\"one, é\"\n,\n2,two".as_bytes()),
        ("b.CSV", "sep=;\nOur questions;\n\nid; Question\n1;one, é\n2;two\n".as_bytes()),
        ("c.csv", "prompt\none, é\ntwo\n".as_bytes()),
        ("a.tsv", &utf16),
        ("a.jsonl", br#"{"id":1,"prompt":"one, \u00e9"} "two""#),
        ("a.json", "[\n\"one, é\",\n{\"text\": \"two\"}]".as_bytes()),
        (
            "batch",
            r#"{"body":{"messages":[{"role":"user","content":"one, é"},{"role":"assistant","content":"x"}]}}
            {"input":"two"}"#
                .as_bytes(),
        ),
    ];
    for (name, content) in files {
        let (mock, file) = (engine(), folder.path().join(name));
        fs::write(&file, content).unwrap();
        assert!(bench(&mock, &["--prompts", file.to_str().unwrap()]).await.unwrap().contains("sent again"));
        let sent = |seen: &Seen| serde_json::from_slice::<Value>(&seen.body).unwrap()["messages"].take();
        let expected = ["one, é", "two", "one, é"].map(|text| chat(text)["messages"].take());
        assert_eq!(mock.seen()[..3].iter().map(sent).collect::<Vec<_>>(), expected, "{name}");
    }
}

#[tokio::test]
async fn a_prompt_that_begins_with_a_quotation_keeps_its_quotes() {
    let prompts = ["\"Hello\" in French?", "\"Yes\" or \"no\"", "say \"a\",\nthen b"];
    let cells = [prompts[0], prompts[1], "\"say \"\"a\"\",\nthen b\" "];
    for content in [format!("prompt\n{}", cells.join("\n")), format!("id,prompt,n\r\n1,{},2", cells.join(",2\r\n1,"))] {
        let (mock, file) = (engine(), tempfile::Builder::new().suffix(".csv").tempfile().unwrap());
        fs::write(&file, &content).unwrap();
        bench(&mock, &["--prompts", file.path().to_str().unwrap()]).await.unwrap();
        let sent: Vec<_> = mock.seen()[..3].iter().map(|seen| seen.json()["messages"][0]["content"].take()).collect();
        assert_eq!(sent, prompts, "{content}");
    }
}

#[tokio::test]
async fn every_part_of_a_record_is_sent() {
    let expected = json!([{"role": "system", "content": "s"}, {"role": "user", "content": "a\n\nb"}]);
    for (suffix, content) in [
        (".jsonl", r#"{"system": "s", "instruction": "a", "context": "b"}"#.to_owned()),
        (".csv", "System,Instruction,Input\ns,a,b".to_owned()),
        (".csv", format!("id,messages\n1,\"{}\"", expected.to_string().replace('"', "\"\""))),
    ] {
        let (mock, file) = (engine(), tempfile::Builder::new().suffix(suffix).tempfile().unwrap());
        fs::write(&file, &content).unwrap();
        bench(&mock, &["--prompts", file.path().to_str().unwrap()]).await.unwrap();
        assert_eq!(mock.seen()[0].json()["messages"], expected, "{content}");
    }
}

#[tokio::test]
async fn a_mistake_is_named_before_the_load_begins() {
    let (folder, mock) = (tempfile::tempdir().unwrap(), engine());
    for (name, content, expected) in [
        ("a.csv", "id;frage\n1;x\n", "choose with --column from: id, frage"),
        ("b.csv", "id,prompt\n1,one, two\n", "line 2 has more cells"),
        ("a.jsonl", "{\"prompt\":\"a\"}\n{\"prompt\":", "line 2"),
        ("c.csv", "id,prompt\n1,\"one\n2,two\n", "line 2 opens a quote"),
        ("d.csv", "prompt\r\none\r\n\r\n\"two\r\nthree\r\nsay \"four\"\r\n", "line 4 opens a quote"),
        ("e.csv", "id,prompt\n1,\"one\n2,two\n3,\"three\n", "line 2 opens a quote"),
        ("a.tsv", "id\tprompt\n1\t\"one\n2\ttwo\n3\ta nail of 5\"\n", "line 2 opens a quote"),
        ("a.txt", "\n\n", "holds no prompt"),
    ] {
        let file = folder.path().join(name);
        fs::write(&file, content).unwrap();
        let error = bench(&mock, &["--prompts", file.to_str().unwrap()]).await.unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
    assert!(bench(&mock, &["--html", "/no/such/folder/a.html"]).await.unwrap_err().contains("cannot write"));
    assert_eq!(mock.calls(), 0);
    mock.answer([Script::error(400)]);
    assert!(bench(&mock, &[]).await.unwrap_err().contains("400 Bad Request: the engine's words"));
    mock.page("/v1/models", Script::error(401));
    assert!(bench(&mock, &[]).await.unwrap_err().contains("--api-key"));
}

#[tokio::test]
async fn an_endpoints_text_stays_text_and_the_json_calibrates_a_plan() {
    let (folder, mock) = (tempfile::tempdir().unwrap(), engine());
    let (page, json) = (folder.path().join("a.html"), folder.path().join("a.json"));
    mock.page("/v1/models", Script::json(200, r#"{"data":[{"id":"=<script>\u001b"}]}"#));
    let csv = bench(&mock, &["--format", "csv", "--html", page.to_str().unwrap(), "--api-key", "k"]).await.unwrap();
    let page = fs::read_to_string(page).unwrap();
    assert!(csv.contains(",'=<script> ,") && page.contains("=&lt;script&gt;") && !page.contains("<script"), "{csv}");
    assert_eq!(
        (mock.last().header("authorization"), mock.last().text().contains("ignore_eos")),
        (Some("Bearer k"), false)
    );

    fs::write(&json, bench(&mock, &["--format", "json"]).await.unwrap()).unwrap();
    let flags = ["plan", "--decode-rate", "3", "--format", "json", "--from"];
    let plan: Value = serde_json::from_str(&outcome(&sluicegate(&flags).arg(json).output().unwrap()).unwrap()).unwrap();
    assert!(plan["decode_ms"] == 1000.0 && plan["prefill_ms"].as_f64() > Some(0.0), "{plan}");
}

/// The output or the error of a run with only these flags.
async fn bench_with(mock: &Mock, flags: &str) -> Result<String, String> {
    let mut command = sluicegate(&["bench", &mock.listen().await.to_string()]);
    command.args(flags.split_whitespace());
    outcome(&tokio::task::spawn_blocking(move || command.output().unwrap()).await.unwrap())
}

const AGENTS: &str = "--workload agents --sessions 1 --context-tokens 64 --turns 2 --pause 0s --requests 3";

#[tokio::test]
async fn a_conversation_grows_by_the_real_answer_and_follows_its_seed() {
    let turns = async |seed: u32| {
        let mock = engine();
        bench_with(&mock, &format!("{AGENTS} --seed {seed}")).await.unwrap();
        let sent = |seen: &Seen| serde_json::from_slice::<Value>(&seen.body).unwrap()["messages"].take();
        // The warm-up and the baseline come first.
        mock.seen()[7..].iter().map(sent).collect::<Vec<_>>()
    };
    let sent = turns(1).await;
    let [first, second, next] = [0, 1, 2].map(|turn| sent[turn].as_array().unwrap());
    assert_eq!((&second[..2], &second[2]), (&first[..], &json!({"role": "assistant", "content": "ab"})));
    assert_eq!([&second[0]["role"], &second[1]["role"], &second[3]["role"]], ["system", "user", "user"]);
    assert!(next.len() == 2 && next[0] == first[0] && next[1] != first[1]);
    assert!(turns(1).await == sent && turns(2).await != sent);
}

#[tokio::test]
async fn every_format_reports_turns_and_the_cached_share() {
    let usage = json!({"prompt_tokens": 8, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 6}});
    let usage = format!("data: {}\n\n", json!({"choices": [], "usage": usage}));
    let mock = Mock::new([Script::events().send(delta("a")).send(STOP).send(usage).send(DONE)]);
    let page = tempfile::NamedTempFile::new().unwrap();
    let text = bench_with(&mock, &format!("{AGENTS} --html {}", page.path().display())).await.unwrap();
    for report in [text, fs::read_to_string(page).unwrap()] {
        assert!(["Turns/min", "75.0%", "sessions 1"].iter().all(|part| report.contains(part)), "{report}");
    }
    let csv = bench_with(&mock, &format!("{AGENTS} --format csv")).await.unwrap();
    assert!(csv.contains(",sessions,turns_per_min,cached_share,refusals") && csv.trim().ends_with(",0.75,0"), "{csv}");
    let json: Value =
        serde_json::from_str(&bench_with(&mock, &format!("{AGENTS} --format json")).await.unwrap()).unwrap();
    assert!(json["levels"][0]["cached_share"] == 0.75 && json["levels"][0]["turns_per_min"].is_f64(), "{json}");

    assert!(bench_with(&engine(), AGENTS).await.unwrap().contains("--enable-prompt-tokens-details"));
}

#[tokio::test]
async fn flags_of_the_other_workload_are_refused() {
    let mock = engine();
    for (flags, expected) in [
        ("--workload agents --rate 5", "cannot be used with '--rate"),
        ("--workload agents --concurrency 5", "cannot be used with '--concurrency"),
        ("--workload agents --prompts a.txt", "cannot be used with '--prompts"),
        ("--workload agents --input-tokens 5", "cannot be used with '--input-tokens"),
        ("--sessions 4", "--workload <NAME>"),
        ("--turns 4 --concurrency 2", "cannot be used with '--concurrency"),
        ("--workload agents --sessions 10k --context-tokens 1M", "lower --sessions"),
    ] {
        let error = bench_with(&mock, flags).await.unwrap_err();
        assert!(error.contains(expected), "{flags}: {error}");
    }
    assert_eq!(mock.calls(), 0);
}
