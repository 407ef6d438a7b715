"""Uploads and background responses that are large and many, under the memory cap."""

import json

from caller import Connection, Request
from dialects import RESPONSES, ask
from outcomes import crowd, judge
from parts import Engine, eventually

BUSY = {"overloaded", "too_many_concurrent", "rate_limited"}


async def submit(url, request):
    with await Connection.open(url) as connection:
        reply = await connection.exchange(request)
    return json.loads(reply.body)["object"] if reply.status == 200 else judge(request, reply)


def test_a_flood_of_uploads(capped):
    gateway = capped()
    field = b'--edge\r\nContent-Disposition: form-data; name="%b"%b\r\n\r\n%b\r\n'
    form = field % (b"purpose", b"", b"batch") + field % (b"file", b'; filename="a"', b"line\n" * 400_000) + b"--edge--"
    request = Request("/v1/files", form, {"content-type": "multipart/form-data; boundary=edge"})
    gateway.endures(crowd(600, 200, lambda _: submit(gateway.url, request)), {"file", "storage_full"}, BUSY)


def test_a_flood_of_background_responses(capped, stack, tmp_path):
    gateway = capped(stack.enter_context(Engine(tmp_path, "--prefill-rate", "inf", "--seats", "64")).url)
    request = ask("word" * 25_000, 50, RESPONSES, background=True)

    async def flood():
        outcomes = await crowd(1500, 100, lambda _: submit(gateway.url, request))
        eventually(lambda: gateway.gateway.status()["batches"]["open_responses"] == 0, 120)
        return outcomes

    gateway.endures(flood(), {"response"}, BUSY | {"storage_full"})
