//! The binary's commands.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Output, Stdio},
};

use crate::support::*;

fn said(output: &Output) -> (Option<i32>, String, String) {
    (
        output.status.code(),
        String::from_utf8_lossy(&output.stdout).into_owned(),
        String::from_utf8_lossy(&output.stderr).into_owned(),
    )
}

#[test]
fn check_reports_on_every_file() {
    let folder = tempfile::tempdir().unwrap();
    let unset = "pools: {p: {backends: [\"${A}\", \"${B}\"], concurrency: \"${N}\", routing: \"${R}\", api_key: \"${file:absent}\"}}";
    for (name, text) in [("good.yaml", "pools: {p: {backends: a}}"), ("unset.yaml", unset), ("bad.yaml", "pool: {}")] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let check = |args: &[&str]| said(&sluicegate(&["check"]).args(args).current_dir(&folder).output().unwrap());

    let (code, out, errors) = check(&["bad.yaml", "good.yaml", "unset.yaml", "absent.yaml"]);
    assert_eq!((code, out.as_str()), (Some(1), "good.yaml: ok (1 pool, 1 backend)\n"));
    for expected in [
        "bad.yaml:1: unknown key `pool`; did you mean `pools`?",
        "unset.yaml:1: pools.p.backends: the variable A",
        "absent.yaml: cannot be read",
    ] {
        assert!(errors.contains(expected), "{errors}");
    }
    assert_eq!(check(&["--no-env", "unset.yaml"]).0, Some(0));
    assert_eq!(check(&["--no-env", "bad.yaml"]).0, Some(1));
}

#[tokio::test]
async fn a_backend_flag_is_a_whole_configuration_and_beats_the_file() {
    let engine = Process::engine(&["--decode-rate", "inf"]);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "{server: {listen: \"${UNSET}\"}, pools: {p: {backends: \"${UNSET}\"}}}").unwrap();
    for policy in [&[][..], &["--policy", file.path().to_str().unwrap()]] {
        let mut command =
            sluicegate(&["serve", "--listen", "0", "--admin", "0", "--backend", &engine.address.to_string()]);
        command.args(policy).env("SLUICEGATE_PORT", "tcp://127.0.0.1:1").env("SLUICEGATE_SERVICE_HOST", "127.0.0.1");
        assert_eq!(Process::start(&mut command).chat(&chat("hi")).await.status, 200);
    }
}

#[test]
fn serve_says_why_it_cannot_start() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    for (args, expected) in [
        (&["serve"][..], "--backend"),
        (&["serve", "--backend", "ftp://127.0.0.1"], "use `http://`"),
        (&["serve", "--backend", "127.0.0.1:1", "--listen", &address], "choose another address with `--listen`"),
        (&["serve", "--backend", &address, "--listen", &address], "this gateway's own address"),
    ] {
        let (code, _, errors) = said(&sluicegate(args).output().unwrap());
        assert!(code != Some(0) && errors.contains(expected), "{errors}");
    }
}

#[tokio::test]
async fn the_demos_curl_line_works() {
    let mut demo = sluicegate(&["demo", "--listen", "0", "--admin", "0"])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let line = BufReader::new(demo.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap)
        .find(|line| line.contains("curl"))
        .unwrap();
    let address = line.split("http://").nth(1).unwrap().split('/').next().unwrap().parse().unwrap();
    let answer = over_tcp(address, "POST", CHAT).body(line.split('\'').nth(3).unwrap().to_owned()).await;
    demo.kill().unwrap();
    demo.wait().unwrap();
    assert!(answer.text().ends_with(DONE) && answer.header("x-simulated").is_some(), "{}", answer.text());
}
