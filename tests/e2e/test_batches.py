"""The official SDK's files, batches, background responses and webhooks, against real engines."""

import json
import queue
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openai
import pytest
from batch_run import CHAT, line, question, run_through_kills
from parts import Engine, Gateway, eventually
from real_engines import RealEngine

SECRET = "whsec_c2x1aWNlZ2F0ZSB0ZXN0IHNlY3JldA=="


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def vllm(folder):
    with RealEngine(folder, "vllm") as engine:
        yield engine.ready()


@pytest.fixture
def hook():
    """A receiver's URL, and the events that the SDK's own verifier has accepted."""
    events = queue.Queue()

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            events.put(openai.OpenAI(api_key="unused").webhooks.unwrap(body, dict(self.headers), secret=SECRET))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook", events
        server.shutdown()


def client_of(stack, folder, engine, hook):
    tenants = {"t": {"api_keys": "k", "webhook": {"url": hook[0], "secret": SECRET}}}
    policy = {
        "server": {"data_dir": "data"},
        "batches": {},
        "pools": {"p": {"backends": engine.url}},
        "tenants": tenants,
    }
    return stack.enter_context(Gateway(folder, policy)).ready().openai(api_key="k", _strict_response_validation=True)


def submit(client, bodies, url=CHAT):
    content = "".join(line(number, body, url) for number, body in enumerate(bodies)).encode()
    file = client.files.create(file=("nightly.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")


def results(client, file_id):
    return {int(it["custom_id"]): it for it in map(json.loads, client.files.content(file_id).text.splitlines())}


def test_the_sdk_uploads_runs_lists_cancels_and_downloads(stack, tmp_path, vllm, hook):
    client, events = client_of(stack, tmp_path, vllm, hook), hook[1]
    ask = {"model": "smol", "temperature": 0, "max_tokens": 8}
    bodies = [ask | {"messages": [{"role": "user", "content": f"Name lock {number}."}]} for number in range(40)]
    batch = submit(client, [*bodies, bodies[0] | {"max_tokens": 10**6}])
    event = events.get(timeout=120)
    assert (event.type, event.data.id) == ("batch.completed", batch.id)
    batch = client.batches.retrieve(batch.id)
    output = results(client, batch.output_file_id)
    for number, body in enumerate(bodies):
        direct = vllm.openai().chat.completions.create(**body).choices[0].message.content
        assert output[number]["response"]["body"]["choices"][0]["message"]["content"] == direct
    assert results(client, batch.error_file_id)[40]["response"]["status_code"] == 400

    long = submit(client, [body | {"max_tokens": 200, "ignore_eos": True} for body in bodies * 50])
    eventually(lambda: client.batches.retrieve(long.id).request_counts.completed, 120)
    assert client.batches.cancel(long.id).status == "cancelling"
    assert events.get(timeout=60).type == "batch.cancelled"
    long = client.batches.retrieve(long.id)
    assert len(results(client, long.output_file_id) | results(client, long.error_file_id)) == 2000
    eventually(lambda: sum(vllm.metric("vllm:num_requests_running")) == 0)

    assert [listed.id for listed in client.batches.list(limit=1)] == [long.id, batch.id]
    assert len([client.files.delete(file.id) for file in client.files.list(limit=2)]) == 6
    with pytest.raises(openai.NotFoundError):
        client.files.retrieve(batch.input_file_id)


@pytest.mark.parametrize("kind", ["vllm", "llama.cpp"])
def test_the_sdk_polls_streams_and_cancels_a_background_response(stack, tmp_path, vllm, engines, hook, kind):
    engine = vllm if kind == "vllm" else engines[0]
    # The engines' own events lack members that the SDK's strict mode wants.
    client = client_of(stack, tmp_path, engine, hook).with_options(_extra_kwargs={"_strict_response_validation": False})
    ask = {"model": "smol", "input": "Tell me about locks.", "temperature": 0, "max_output_tokens": 16}
    direct = engine.openai().responses.create(**ask).output_text

    created = client.responses.create(**ask, background=True)
    assert (created.status, hook[1].get(timeout=60).data.id) == ("queued", created.id)
    assert client.responses.retrieve(created.id).output_text == direct

    with client.responses.create(**ask, background=True, stream=True) as stream:
        first = [next(stream) for _ in range(3)]
    rest = list(client.responses.retrieve(first[0].response.id, stream=True, starting_after=2))
    assert [event.sequence_number for event in first + rest] == list(range(3 + len(rest)))
    assert "".join(event.delta for event in first + rest if event.type == "response.output_text.delta") == direct
    assert rest[-1].response.output_text == direct

    endless = client.responses.create(
        **ask | {"max_output_tokens": 1500}, background=True, extra_body={"ignore_eos": True}
    )
    assert client.responses.cancel(endless.id).status == "cancelled"


def test_each_line_has_one_right_result_through_kills(tmp_path):
    toll = run_through_kills(tmp_path, 1500, 400, 5, lambda _: None)
    assert toll.generations >= 1500


def test_a_full_disk_refuses_an_upload_and_only_delays_a_batch(stack, tmp_path):
    engine, disk = stack.enter_context(Engine(tmp_path, "--decode-rate", "40")), tmp_path / "disk"
    disk.mkdir()
    mount = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size=2m none {disk} && exec "$@"', "sh"]
    policy = {"server": {"data_dir": str(disk)}, "batches": {}, "pools": {"p": {"backends": engine.url}}}
    gateway = stack.enter_context(Gateway(tmp_path, policy, under=mount)).ready()
    client, inside = gateway.openai(), Path(f"/proc/{gateway.process.pid}/root{disk}")
    spare = client.files.create(file=("spare.jsonl", bytes(800_000)), purpose="batch")
    batch = submit(client, [question(number, 100) for number in range(400)])
    with pytest.raises(openai.APIStatusError, match=r"507.*disk"):
        client.files.create(file=("large.jsonl", bytes(1_300_000)), purpose="batch")
    eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed)
    eventually(lambda: len(list((inside / "jobs").glob("file-*[0-9a-f].data"))) == 2)
    with pytest.raises(OSError, match="No space"):
        (inside / "filler").write_bytes(bytes(2 << 20))
    eventually(lambda: "is full" in (gateway.status()["batches"]["open"][0]["waiting_for"] or ""))
    assert client.chat.completions.create(**question(0, 100)).choices
    assert client.files.delete(spare.id).deleted
    eventually(lambda: client.batches.retrieve(batch.id).status == "completed")
    assert sorted(results(client, client.batches.retrieve(batch.id).output_file_id)) == list(range(400))
    assert engine.requests() == 401
