"""Records what a release writes to the store, and loads such a recording into a fresh Valkey.

Run as a script, it prints a recording of the binary that SLUICEGATE names. See tests/fixtures/README.md.
"""

import http.client
import json
import tempfile
import uuid
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parts import Engine, Gateway, Valkey, eventually

Json = dict[str, Any]

CHAT = "/v1/chat/completions"

# One script, so that every entry is of the same instant.
DUMP = """
local entries = {}
for _, key in ipairs(redis.call('KEYS', '*')) do
  local kind = redis.call('TYPE', key).ok
  local value = kind == 'string' and redis.call('GET', key)
    or kind == 'hash' and redis.call('HGETALL', key)
    or redis.call('ZRANGE', key, 0, -1, 'WITHSCORES')
  entries[key] = {type = kind, ttl_ms = redis.call('PTTL', key), value = value}
end
return cjson.encode(entries)
"""


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: str

    @property
    def code(self) -> str:
        return json.loads(self.body)["error"]["code"]


def begin(url: str, request: Json) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    connection.request("POST", request["path"], request["body"], request["headers"])
    return connection


def send(url: str, request: Json) -> Answer:
    with closing(begin(url, request)) as connection:
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read().decode())


def start_gateway(folder: Path, sections: Json, engine: Engine, valkey: Valkey) -> Gateway:
    # On two busy cores, the default timeout would be a test of the machine.
    store = {"url": f"redis://{valkey.address}", "timeout": "5s", "on_failure": "refuse"}
    return Gateway(folder, {"pools": {"p": {"backends": engine.url}}, "store": store} | sections)


def kind_of(key: str) -> str:
    """Keys are PREFIX:v1:KIND:{NAME}."""
    return key.split(":")[2]


def now_ms(valkey: Valkey) -> float:
    seconds, micros = map(int, valkey.ask("TIME").split())
    return seconds * 1e3 + micros / 1e3


def dump(valkey: Valkey) -> Json:
    entries = json.loads(valkey.ask("EVAL", DUMP, "0"))
    for entry in entries.values():
        if entry["type"] != "string":
            entry["value"] = dict(zip(entry["value"][::2], entry["value"][1::2], strict=True))
    return {key: {name: entries[key][name] for name in ("type", "ttl_ms", "value")} for key in sorted(entries)}


def load(valkey: Valkey, recording: Json) -> None:
    """Writes the recorded entries, with their times shifted as if they had been recorded just now."""
    shift = now_ms(valkey) - recording["recorded_at_ms"]
    for key, entry in recording["entries"].items():
        value = entry["value"]
        if entry["type"] == "string":
            line, forms = value.split("\n", 1)
            head = json.loads(line)
            head |= {time: head[time] + shift for time in ("begun", "made")}
            valkey.ask("SET", key, f"{json.dumps(head)}\n{forms}")
        elif entry["type"] == "hash":
            for field, text in value.items():
                valkey.ask("HSET", key, field, str(float(text) + shift) if field == "at" else text)
        else:
            for member, time in value.items():
                valkey.ask("ZADD", key, str(float(time) + shift), member)
        assert valkey.ask("PEXPIRE", key, str(entry["ttl_ms"])) == "1"


def chat(tenant: str, question: str, *, keyed: bool = False, path: str = CHAT, **members: Any) -> Json:
    body = {"model": "simulated", "messages": [{"role": "user", "content": question}], "max_tokens": 3} | members
    headers = {"x-api-key": tenant} | ({"idempotency-key": str(uuid.uuid4())} if keyed else {})
    return {"path": path, "headers": headers, "body": json.dumps(body)}


def record(folder: Path) -> Json:
    def bucket(burst: int) -> Json:
        return {"rate": "1/day", "burst": burst}

    limits = {
        "reader": {},
        "purged": {},
        "out-of-requests": {"requests": bucket(1)},
        "out-of-tokens": {"tokens": bucket(20)},
        "busy": {"concurrent": 1},
    }
    sections = {
        "limits": {"requests": bucket(1000), "tokens": bucket(1_000_000), "concurrent": 10},
        "tenants": {name: {"api_keys": name, "limits": own} for name, own in limits.items()},
        "cache": {"exact": {"ttl": "1h"}},
    }
    requests = {
        "cached whole": chat("reader", "What is a sluice?", temperature=0),
        "cached stream": chat("reader", "What is a weir?", temperature=0, stream=True),
        "cached message": chat("reader", "What is a lock?", path="/v1/messages", temperature=0),
        "keyed whole": chat("reader", "Open the gate.", keyed=True),
        "keyed stream": chat("reader", "Close the gate.", keyed=True, stream=True),
        "purged": chat("purged", "What is a sluice?", temperature=0),
        "out of requests": chat("out-of-requests", "hi"),
        "out of tokens": chat("out-of-tokens", "hi", max_tokens=20),
    }
    with ExitStack() as stack:
        valkey = stack.enter_context(Valkey(folder))
        engine = stack.enter_context(Engine(folder, "--decode-rate", "100"))
        writer, reader = (stack.enter_context(start_gateway(folder, sections, engine, valkey)).ready() for _ in "wr")
        for request in requests.values():
            assert send(writer.url, request).status == 200

        def count(kind: str) -> int:
            return sum(kind_of(key) == kind and "holder" not in entry["value"] for key, entry in dump(valkey).items())

        eventually(lambda: (count("answer"), count("idempotency"), count("concurrent")) == (4, 2, 0))
        # What the release itself serves from these entries, at a gateway that has not seen them.
        stored = [name for name in requests if name.startswith(("cached", "keyed"))]
        answers = {name: send(reader.url, requests[name]).body for name in stored}
        assert engine.requests() == len(requests)
        assert send(writer.admin, {"path": "/cache/purge?tenant=purged", "headers": {}, "body": ""}).status == 200
        eventually(lambda: count("concurrent") == 0)

        # A lease is in the store only while its request runs.
        requests["busy"] = chat("busy", "hi", max_tokens=1000, stream=True)
        running = stack.enter_context(closing(begin(writer.url, requests["busy"]))).getresponse()
        assert running.status == 200
        return {
            "recorded_at_ms": now_ms(valkey),
            "policy": sections,
            "requests": requests,
            "answers": answers,
            "entries": dump(valkey),
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(record(Path(scratch)), indent=2))
