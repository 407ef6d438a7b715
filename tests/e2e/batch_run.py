"""Runs one batch through a gateway that is killed again and again."""

import http.client
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parts import Engine, Gateway, eventually

CHAT = "/v1/chat/completions"
SLOTS = 32


@dataclass
class Toll:
    seconds: float
    input_bytes: int
    generations: int


def question(number: int, size: int) -> dict[str, Any]:
    """Of about `size` bytes, of which most are shared with one line in a hundred."""
    document = f"document {number % 100}: " + "word " * (size // 5)
    messages = [{"role": "system", "content": document}, {"role": "user", "content": f"question {number}"}]
    return {"model": "simulated", "messages": messages, "max_tokens": 8}


def line(custom_id: object, body: dict[str, Any], url: str = CHAT) -> str:
    return json.dumps({"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}) + "\n"


def run_through_kills(folder: Path, lines: int, size: int, kills: int, inspect: Callable[[Gateway], object]) -> Toll:
    """Checks that each line has one result, which is the engine's own. Each gateway is inspected before it ends."""
    with (folder / "input.jsonl").open("w") as file:
        file.writelines(line(number, question(number, size)) for number in range(lines))
    with Engine(folder, "--seats", str(SLOTS), "--prefill-rate", "inf", "--decode-rate", "400") as engine:
        pools = {"p": {"backends": engine.url, "concurrency": SLOTS}}
        policy = {"server": {"data_dir": "data"}, "batches": {}, "pools": pools, "telemetry": {"access_log": False}}
        gateway, began, chance = Gateway(folder, policy).ready(), time.monotonic(), random.Random(1)
        try:
            file = gateway.openai().files.create(file=folder / "input.jsonl", purpose="batch")
            batch = gateway.openai().batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
            # The first kill comes while the file is being validated.
            for sent in [0, *sorted(chance.randrange(lines * 9 // 10) for _ in range(kills - 1))]:
                eventually(lambda sent=sent: engine.requests() >= sent, 600)
                time.sleep(chance.random() / 20)
                inspect(gateway)
                gateway.kill()
                gateway = Gateway(folder, policy).ready()
            client = gateway.openai()
            eventually(lambda: client.batches.retrieve(batch.id).status == "completed", 600)
            batch, seconds = client.batches.retrieve(batch.id), time.monotonic() - began
            results = [json.loads(result) for result in client.files.content(batch.output_file_id).text.splitlines()]
            inspect(gateway)
        finally:
            gateway.kill()
        generations = int(engine.requests())
    assert sorted(int(result["custom_id"]) for result in results) == list(range(lines))
    assert (batch.request_counts.completed, batch.error_file_id) == (lines, None)
    assert lines <= generations <= lines + 2 * SLOTS * kills
    check_answers(folder, results, size)
    return Toll(seconds, file.bytes, generations)


def check_answers(folder: Path, results: list[dict[str, Any]], size: int) -> None:
    """The simulated engine's answer is a hash of its prompt."""
    with Engine(folder, "--prefill-rate", "inf", "--decode-rate", "inf") as engine:
        connection = http.client.HTTPConnection(engine.url.removeprefix("http://"))
        for result in results:
            connection.request("POST", CHAT, json.dumps(question(int(result["custom_id"]), size)))
            assert result["response"]["body"]["choices"] == json.load(connection.getresponse())["choices"]
