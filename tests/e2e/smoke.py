"""Checks that an installed Sluicegate answers through `demo` and `serve`, on loopback. It needs only Python.

Usage: smoke.py COMMAND..., where COMMAND is the binary, or a command that runs it on this machine's network.
"""

import json
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

TIMEOUT_SECONDS = 60
ADDRESS = r"(127\.0\.0\.1:\d+)"
FREE_PORTS = ["--listen", "0", "--admin", "0"]
# Loopback is not reached through a proxy, whatever the environment says.
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def running(command, announcement):
    """Starts a server, and yields the addresses in its output that `announcement` matches. It must stop cleanly."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        output, deadline = Path(log.name), time.monotonic() + TIMEOUT_SECONDS
        try:
            while not (found := re.search(announcement, output.read_text(), re.DOTALL)):
                assert process.poll() is None and time.monotonic() < deadline, f"{command} did not start"
                time.sleep(0.1)
            yield found.groups()
            process.send_signal(signal.SIGINT)
            assert process.wait(TIMEOUT_SECONDS) == 0, f"{command} exited with {process.returncode}"
        except BaseException:
            process.kill()
            process.wait()
            sys.stderr.write(output.read_text())
            raise


def fetch(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"content-type": "application/json"})
    with HTTP.open(request, timeout=TIMEOUT_SECONDS) as reply:
        return reply.read().decode()


def check_gateway(name, api, admin):
    question = {"model": "simulated", "max_tokens": 4, "messages": [{"role": "user", "content": "Hello"}]}
    answer = json.loads(fetch(f"http://{api}/v1/chat/completions", question))["choices"][0]["message"]["content"]
    assert answer, f"{name} gave an empty answer"
    assert "Sluicegate" in fetch(f"http://{admin}/"), f"{name} has no live page"
    print(f"{name} answered {answer!r}", flush=True)


def main(sluicegate):
    subprocess.run([*sluicegate, "--version"], check=True)
    with running([*sluicegate, "demo", *FREE_PORTS], f"http://{ADDRESS}/v1.*http://{ADDRESS}/") as addresses:
        check_gateway("demo", *addresses)
    with running([*sluicegate, "engine", "--listen", "0"], f"listen={ADDRESS}") as (engine,):
        serve = [*sluicegate, "serve", "--backend", engine, *FREE_PORTS]
        with running(serve, f"listen={ADDRESS} admin={ADDRESS}") as addresses:
            check_gateway("serve", *addresses)


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
