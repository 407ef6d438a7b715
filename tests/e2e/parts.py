"""The real programs that the tests run, each on loopback ports of its own."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import anthropic
import openai

PARTS = Path(os.environ["SLUICEGATE_PARTS"])
SLUICEGATE = os.environ["SLUICEGATE"]
T = TypeVar("T")

_handed_out: set[int] = set()


def free_address() -> str:
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if port not in _handed_out:
            _handed_out.add(port)
            return f"127.0.0.1:{port}"


def get(url: str) -> str:
    with urllib.request.urlopen(url, timeout=30) as response:
        return response.read().decode()


def eventually(attempt: Callable[[], T], seconds: float = 60) -> T:
    """Repeats `attempt` until it returns something true."""
    deadline, problem = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        try:
            if result := attempt():
                return result
        except OSError as error:
            problem = error
        time.sleep(0.05)
    raise TimeoutError(f"still not true after {seconds} s") from problem


def run(*command: str | Path, stdin: str = "", variables: dict[str, str] | None = None) -> str:
    """The output of a command that must succeed, and give no warning."""
    env = os.environ | (variables or {})
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, env=env, timeout=300)
    if done.returncode or "Warning:" in done.stderr:
        raise ChildProcessError(f"{' '.join(map(str, command))}: {done.stdout}{done.stderr}")
    return done.stdout


class Authority:
    """Issues certificates with openssl."""

    def __init__(self, folder: Path, name: str) -> None:
        self.stem = folder / name
        self.cert, self.key = self._make(self.stem, f"/CN={name}")

    def issue(self, name: str, *names: str, group: str = "users") -> tuple[str, str]:
        """`names` are as in `IP:127.0.0.1`."""
        flags = ["-CA", self.cert, "-CAkey", self.key, "-addext", "basicConstraints=CA:FALSE"]
        flags += ["-addext", f"subjectAltName={','.join(names)}"] if names else []
        return self._make(f"{self.stem}-{name}", f"/CN={name}/O={group}", *flags)

    @staticmethod
    def _make(stem: str | Path, subject: str, *flags: str) -> tuple[str, str]:
        cert, key = f"{stem}.crt", f"{stem}.key"
        request = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        run(*request, "-subj", subject, "-out", cert, "-keyout", key, *flags)
        return cert, key


class Program:
    """A child process, which is killed on leaving its `with` block."""

    def __init__(self, log: Path, *command: str | Path, variables: dict[str, str] | None = None) -> None:
        self.log = log
        with log.open("w") as output:
            env = os.environ | (variables or {})
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class ModelServer(Program):
    """Something that the SDKs can call. They do not retry, so that they hide no failure."""

    url: str

    def openai(self, **options: Any) -> openai.OpenAI:
        return openai.OpenAI(**{"base_url": f"{self.url}/v1", "api_key": "unused", "max_retries": 0} | options)

    def anthropic(self) -> anthropic.Anthropic:
        return anthropic.Anthropic(base_url=self.url, api_key="unused", max_retries=0)


class Llama(ModelServer):
    """llama.cpp with two slots, in F32 throughout so that its text is repeatable."""

    def __init__(self, folder: Path, context: int = 4096) -> None:
        address = free_address()
        host, port = address.split(":")
        flags = f"--host {host} --port {port} -a smol -t 1 -c {context} -np 2"
        flags += " -fa off -ctk f32 -ctv f32 --metrics --no-webui"
        server = PARTS / "llama/bin/llama-server"
        super().__init__(folder / f"llama-{port}.log", server, "-m", PARTS / "smol.gguf", *flags.split())
        self.url = f"http://{address}"

    def ready(self) -> Self:
        eventually(lambda: get(f"{self.url}/health"))
        return self

    def metrics(self) -> dict[str, float]:
        lines = (line.split() for line in get(f"{self.url}/metrics").splitlines() if line.startswith("llamacpp:"))
        return {name.removeprefix("llamacpp:"): float(value) for name, value in lines}


class Engine(ModelServer):
    """A simulated engine."""

    def __init__(self, folder: Path, *flags: str, address: str | None = None) -> None:
        address = address or free_address()
        super().__init__(folder / f"engine-{address}.log", SLUICEGATE, "engine", "--listen", address, *flags)
        self.url = f"http://{address}"
        eventually(lambda: get(f"{self.url}/v1/models"))

    def requests(self) -> float:
        lines = get(f"{self.url}/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("simulated:requests_total"))


class Valkey(Program):
    def __init__(self, folder: Path, *flags: str | Path, address: str | None = None) -> None:
        self.address = address or free_address()
        self.port = self.address.split(":")[1]
        command = [PARTS / "valkey/bin/valkey-server", "--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        super().__init__(folder / f"valkey-{self.port}.log", *command, "--dir", folder, *flags)
        eventually(lambda: "Ready to accept" in self.log.read_text())

    def ask(self, *command: str) -> str:
        return run(PARTS / "valkey/bin/valkey-cli", "-p", self.port, *command).strip()


class Gateway(ModelServer):
    def __init__(
        self, folder: Path, policy: dict[str, Any], variables: dict[str, str] | None = None, under: Sequence[str] = ()
    ) -> None:
        """`under` is a command that ends by executing its arguments."""
        listen, admin = free_address(), free_address()
        self.url, self.admin = f"http://{listen}", f"http://{admin}"
        self.file = file = folder / f"gateway-{listen.split(':')[1]}.json"
        file.write_text(json.dumps(policy))
        command = ["serve", "--policy", file, "--listen", listen, "--admin", admin]
        super().__init__(file.with_suffix(".log"), *under, SLUICEGATE, *command, variables=variables)

    def ready(self) -> Self:
        eventually(lambda: get(f"{self.admin}/readyz"))
        return self

    def status(self) -> dict[str, Any]:
        return json.loads(get(f"{self.admin}/status"))

    def metric(self, prefix: str) -> float:
        """The sum of the series that begin with `prefix`."""
        lines = get(f"{self.admin}/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(prefix))

    def records(self) -> list[dict[str, Any]]:
        """The access log so far."""
        return [json.loads(line) for line in self.log.read_text().splitlines() if line.startswith("{")]


class Demo(Gateway):
    def __init__(self, folder: Path) -> None:
        listen, admin = free_address(), free_address()
        self.url, self.admin = f"http://{listen}", f"http://{admin}"
        Program.__init__(self, folder / "demo.log", SLUICEGATE, "demo", "--listen", listen, "--admin", admin)


class Jaeger(Program):
    """Jaeger, behind a relay that takes OTLP."""

    def __init__(self, folder: Path) -> None:
        ui, zipkin, grpc, otlp = (free_address() for _ in range(4))
        ports = {"query.http-server": ui, "collector.zipkin": zipkin, "collector.grpc-server": grpc}
        ports["reporter.grpc"] = grpc
        # Its other ports would otherwise open on every interface.
        others = ("query.grpc-server", "admin.http", "collector.http-server", "http-server")
        flags = [f"--{name}.host-port={at}" for name, at in (ports | {name: free_address() for name in others}).items()]
        agents = ("jaeger-binary", "jaeger-compact", "zipkin-compact")
        flags += [f"--processor.{name}.server-host-port={free_address()}" for name in agents]
        super().__init__(folder / "jaeger.log", PARTS / "jaeger/bin/jaeger-all-in-one", *flags)
        relay = [Path(__file__).with_name("otlp_relay.py"), otlp.split(":")[1], f"http://{zipkin}/api/v2/spans"]
        self.relay = Program(folder / "relay.log", sys.executable, *relay)
        self.ui, self.otlp = f"http://{ui}", otlp

    def ready(self) -> Self:
        host, port = self.otlp.split(":")
        eventually(lambda: get(f"{self.ui}/api/services"))
        eventually(lambda: socket.create_connection((host, int(port))).close() is None)
        return self

    def kill(self) -> None:
        self.relay.kill()
        super().kill()

    def spans(self, trace_id: str) -> list[dict[str, Any]]:
        return json.loads(get(f"{self.ui}/api/traces/{trace_id}"))["data"][0]["spans"]
