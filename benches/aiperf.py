"""Has `sluicegate bench` and NVIDIA's aiperf take turns at one llama.cpp server, and prints what each measured.

Usage: aiperf.py URL TOKENIZER    with `sluicegate` and `aiperf` on PATH
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS, USERS, REQUESTS, INPUT, OUTPUT = 3, 1, 12, 32, 12
FIGURES = ["TTFT p50, ms", "Time per token p50, ms", "Total p50, ms", "Output tokens a second"]


def run(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


def ours(url: str) -> tuple[str, list[float]]:
    load = f"--concurrency {USERS} --requests {REQUESTS} --input-tokens {INPUT} --output-tokens {OUTPUT}"
    report = json.loads(run(f"sluicegate bench {url} {load} --format json"))
    level = report["levels"][0]
    times = [level[name]["p50"] for name in ("ttft_ms", "tpot_ms", "total_ms")]
    return report["model"], [*times, level["output_tokens_per_s"]]


def theirs(url: str, model: str, tokenizer: str, seed: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        # Without the two --no flags, it looks for metrics at other ports.
        run(f"""aiperf profile --url {url} --model {model} --tokenizer {tokenizer} --endpoint-type chat --streaming
            --concurrency {USERS} --request-count {REQUESTS} --isl {INPUT} --osl {OUTPUT} --random-seed {seed}
            --extra-inputs ignore_eos:true --use-server-token-count --workers-max 1 --ui none
            --no-gpu-telemetry --no-server-metrics --artifact-dir {folder}""")
        report = json.loads((Path(folder) / "profile_export_aiperf.json").read_text())
    times = [report[name]["p50"] for name in ("time_to_first_token", "inter_token_latency", "request_latency")]
    return [*times, report["output_token_throughput"]["avg"]]


def main(url: str, tokenizer: str) -> None:
    rounds = []
    for seed in range(ROUNDS):
        model, figures = ours(url)
        rounds.append((figures, theirs(url, model, tokenizer, seed)))
    print(f"{'':24}{'bench':>24}{'aiperf':>24}")
    for at, name in enumerate(FIGURES):
        print(f"{name:24}" + "".join(f"{pair[tool][at]:8.1f}" for tool in (0, 1) for pair in rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
