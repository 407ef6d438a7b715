"""Real Claude Code, Codex and the Vercel AI SDK, behind a real nginx, in front of scripted engines that misbehave."""

import json
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from parts import PARTS, Gateway, Program, eventually, free_address, get

READ_TIMEOUT, IDLE, LONG_WAIT = 3, 2, 7
BIN = PARTS / "clients/node_modules/.bin"


class Deployment(ExitStack):
    """nginx, a gateway and two engines of one slot each. `direct(port, turn)` says what goes wrong with a request."""

    def __init__(self, folder, direct, **pool):
        super().__init__()

        class Director(BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.dumps(direct(*self.path.split("/")[1:])).encode()
                self.send_response(200)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        director = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Director))
        threading.Thread(target=director.serve_forever, daemon=True).start()
        self.callback(director.shutdown)

        script, self.engines = Path(__file__).with_name("scripted_engine.py"), {}
        for port in (free_address().split(":")[1] for _ in range(2)):
            command = [sys.executable, script, port, f"http://127.0.0.1:{director.server_port}"]
            self.engines[port] = self.enter_context(Program(folder / f"engine-{port}.log", *command))
            eventually(lambda port=port: get(f"http://127.0.0.1:{port}/v1/models"))

        backends = [f"127.0.0.1:{port}" for port in self.engines]
        pool = {"backends": backends, "concurrency": 1, "timeouts": {"idle": f"{IDLE}s"}} | pool
        policy = {"server": {"keep_alive": "1s"}, "pools": {"p": pool}, "aliases": {"claude-*": "smol"}}
        self.gateway = self.enter_context(Gateway(folder, policy)).ready()

        address = free_address()
        temporary = " ".join(f"{name}_temp_path .;" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (folder / "nginx.conf").write_text(
            f"""daemon off; master_process off; pid nginx.pid; events {{}}
            http {{ access_log access.log; {temporary} server {{ listen {address};
              proxy_http_version 1.1; proxy_read_timeout {READ_TIMEOUT}s;
              location / {{ proxy_pass {self.gateway.url}; }}
            }} }}"""
        )
        nginx = [PARTS / "nginx/usr/sbin/nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        self.nginx, self.url = self.enter_context(Program(folder / "nginx.log", *nginx)), f"http://{address}"
        eventually(lambda: get(f"{self.url}/health"))

    def records(self):
        return [json.loads(line) for line in self.gateway.log.read_text().splitlines() if line.startswith("{")]


def run_client(home, *command, **variables):
    """With nothing of this environment but its programs."""
    variables |= {"HOME": str(home), "PATH": f"{Path(shutil.which('node')).parent}:/usr/bin:/bin", "SHELL": "/bin/bash"}
    options = {"env": variables, "cwd": home, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run(command, timeout=240, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def claude(home, url):
    quiet = dict.fromkeys(["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY"], "1")
    command = [BIN / "claude", "-p", "Write the files.", "--allowedTools", "Bash", "--permission-mode", "acceptEdits"]
    return run_client(home, *command, ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY="unused", **quiet)


def codex(home, url):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        f"""model = "smol"
        model_provider = "gateway"
        check_for_update_on_startup = false
        analytics.enabled = false
        features.plugins = false
        model_providers.gateway = {{ name = "gateway", base_url = "{url}/v1", env_key = "KEY" }}"""
    )
    # Its own sandbox needs user namespaces. The only commands are the scripted engine's.
    flags = ["--skip-git-repo-check", "--sandbox", "danger-full-access"]
    return run_client(home, BIN / "codex", "exec", *flags, "Write the files.", KEY="unused")


@pytest.mark.parametrize("agent", [claude, codex])
def test_an_agent_finishes_its_run_through_every_fault(agent, tmp_path):
    began, calls = {}, []

    def hold_a_slot():
        body = {"model": "smol", "max_tokens": 5, "messages": [{"role": "user", "content": "Wait."}]}
        deployment.gateway.anthropic().messages.create(**body)

    def direct(port, turn):
        calls.append(turn)
        is_first = turn not in began
        age = time.monotonic() - began.setdefault(turn, time.monotonic())
        if turn == "0" and age < 1:
            return {"status": 503}
        if turn == "1" and is_first:
            # These take both slots as this turn ends, so the next one waits in the queue.
            began["holding"] = True
            for _ in range(2):
                threading.Thread(target=hold_a_slot).start()
            eventually(lambda: deployment.gateway.status()["pools"]["p"]["queued"])
        if turn == "other" and began.get("holding") and "2" not in began:
            time.sleep(LONG_WAIT)
        if turn == "2":
            return {"silence": LONG_WAIT}
        if turn == "3" and is_first:
            threading.Timer(0.5, deployment.engines[port].kill).start()
            return {"silence": 60}
        return {}

    home = tmp_path / "home"
    home.mkdir()
    with Deployment(tmp_path, direct) as deployment:
        assert "All finished." in agent(home, deployment.url)
        records = deployment.records()

    assert {file.name: file.read_text() for file in home.glob("turn-*")} == {f"turn-{n}": "done\n" for n in range(4)}
    assert "timed out" not in deployment.nginx.log.read_text()
    assert any(record["outcome"] == "engine_busy" for record in records)
    assert max(record["phases_ms"].get("queue", 0) for record in records) > 1000 * READ_TIMEOUT
    assert (calls.count("2"), calls.count("3")) == (1, 2)


@pytest.mark.parametrize("is_cut", [False, True])
def test_the_vercel_sdk_accepts_keep_alives_and_understands_a_stream_that_is_cut(is_cut, tmp_path):
    def direct(port, _):
        if is_cut:
            threading.Timer(0.5, deployment.engines[port].kill).start()
        return {"silence": IDLE - 0.5}

    with Deployment(tmp_path, direct, retry={"resume": False}) as deployment:
        seen = json.loads(run_client(tmp_path, "node", PARTS / "clients/vercel.js", f"{deployment.url}/v1", "Hi"))
    assert seen["text"] == "All finished."
    assert bool(seen["errors"]) == is_cut
    for error in seen["errors"]:
        assert "Validation" not in error.get("name", "") and "connection to the engine broke" in error["json"]
