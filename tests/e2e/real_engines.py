"""Real vLLM and SGLang on a CPU. Only the model's forward pass is a stand-in: see `engines/standin/standin.py`."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path
from typing import Self

from parts import PARTS, ModelServer, eventually, free_address, get

COMMON_VARIABLES = {
    "PYTHONPATH": str(Path(__file__).with_name("engines") / "standin"),
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def vllm(folder: Path, port: str) -> tuple[str, dict[str, str]]:
    command = f"""{PARTS}/vllm/bin/vllm serve {PARTS}/tokenizer --distributed-executor-backend uni --enforce-eager
        --dtype float32 --enable-prompt-tokens-details --enable-auto-tool-choice --tool-call-parser hermes
        --reasoning-parser qwen3 --default-chat-template-kwargs {{"enable_thinking":false}}"""
    variables = {"VLLM_CACHE_ROOT": str(folder), "VLLM_CONFIG_ROOT": str(folder), "VLLM_NO_USAGE_STATS": "1"}
    return command, variables | {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_HOST_IP": "127.0.0.1"}


def sglang(folder: Path, port: str) -> tuple[str, dict[str, str]]:
    command = f"""{PARTS}/sglang/bin/sglang serve --model-path {PARTS}/tokenizer --device cpu
        --attention-backend torch_native --load-format dummy --sleep-on-idle --max-total-tokens 65536
        --json-model-override-args {{"num_hidden_layers":1}} --enable-metrics --enable-cache-report
        --tool-call-parser qwen --reasoning-parser mimo"""
    return command, {
        "SGLANG_EXTERNAL_MODEL_PACKAGE": "standin_sglang",
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_CACHE_DIR": str(folder),
        "SGLANG_HOST_IP": "127.0.0.1",
        "TORCHDYNAMO_DISABLE": "1",
        # Through a file, since torch's TCP rendezvous listens on every interface.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous-{port}",
    }


Options = tuple[str, dict[str, str]]


def free_port() -> str:
    return free_address().split(":")[1]


def two_ranks(kind: str) -> Options:
    if kind == "sglang":
        return "--dp-size 2", {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    flags = "--data-parallel-size 2 --api-server-count 1 --data-parallel-address 127.0.0.1"
    return f"{flags} --data-parallel-rpc-port {free_port()}", {}


def disaggregated(kind: str, role: str) -> Options:
    """`role` is `prefill` or `decode`. The KV cache goes through NIXL, over TCP on loopback."""
    variables = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
    if kind == "sglang":
        flags = f"--disaggregation-mode {role} --disaggregation-transfer-backend nixl"
        flags += " --disaggregation-decode-retraction-backup cpu_tensor"
        return f"{flags} --disaggregation-bootstrap-port {free_port()}", variables
    kv_role = {"prefill": "kv_producer", "decode": "kv_consumer"}[role]
    config = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": "cpu"}
    side_channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": free_port()}
    return f"--kv-transfer-config {json.dumps(config, separators=(',', ':'))}", variables | side_channel


class RealEngine(ModelServer):
    """It is several processes, in a process group of their own."""

    def __init__(self, folder: Path, kind: str, options: Options = ("", {})) -> None:
        host, port = free_address().split(":")
        command, variables = {"vllm": vllm, "sglang": sglang}[kind](folder, port)
        self.kind, self.url, self.log = kind, f"http://{host}:{port}", folder / f"{kind}-{port}.log"
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                [*f"{command} {options[0]}".split(), "--served-model-name", "smol", "--host", host, "--port", port],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | COMMON_VARIABLES | variables | options[1],
                start_new_session=True,
            )

    def ready(self) -> Self:
        eventually(lambda: self.process.poll() is not None or get(f"{self.url}/health") is not None, 600)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def metric(self, name: str) -> list[float]:
        """The value of each series with this name."""
        lines = get(f"{self.url}/metrics").splitlines()
        return [float(line.split()[-1]) for line in lines if line.startswith(f"{name}{{")]

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
