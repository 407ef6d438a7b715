"""An engine whose answers cost nothing however long they are, and a collector that forgets. Usage: mock.py ADDRESS

A chat is answered with `max_tokens` tokens, and a stream has `tokens_per_event` of them in each event. With `pause`,
a stream waits that many seconds after each event, and does not end before `GET /release`.
"""

import asyncio
import json
import re
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress

PIECE = 64 << 10
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
MODELS = b'{"object": "list", "data": [{"id": "simulated", "owned_by": "vllm"}]}'
released = asyncio.Event()


def answer(tokens: int) -> Iterator[bytes]:
    choice = {"index": 0, "message": {"role": "assistant", "content": "@"}, "finish_reason": "length"}
    usage = {"prompt_tokens": 1, "completion_tokens": tokens, "total_tokens": tokens + 1}
    body = {"id": "mock", "object": "chat.completion", "model": "simulated", "choices": [choice], "usage": usage}
    before, after = json.dumps(body).encode().split(b"@")
    size = 4 * tokens
    yield HEAD % (len(before) + size + len(after)) + before
    for start in range(0, size, PIECE):
        yield b" tok" * (min(PIECE, size - start) // 4)
    yield after


def event(content: str, finish_reason: str | None = None) -> bytes:
    choice = {"index": 0, "delta": {"content": content}, "finish_reason": finish_reason}
    chunk = {"id": "mock", "object": "chat.completion.chunk", "model": "simulated", "choices": [choice]}
    return f"data: {json.dumps(chunk)}\n\n".encode()


async def stream(tokens: int, tokens_per_event: int, pause: float) -> AsyncIterator[bytes]:
    yield b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    one, count = event(" tok" * tokens_per_event), tokens // tokens_per_event
    batch = 1 if pause else PIECE // len(one) + 1
    for start in range(0, count, batch):
        data = one * min(batch, count - start)
        yield b"%x\r\n%b\r\n" % (len(data), data)
        await asyncio.sleep(pause)
    if pause:
        await released.wait()
    end = event("", "length") + b"data: [DONE]\n\n"
    yield b"%x\r\n%b\r\n0\r\n\r\n" % (len(end), end)


async def respond(path: bytes, body: bytes) -> AsyncIterator[bytes]:
    if path == b"/release":
        released.set()
    if path != b"/v1/chat/completions":
        body = MODELS if path == b"/v1/models" else b""
        yield HEAD % len(body) + body
    elif (asked := json.loads(body)).get("stream"):
        async for data in stream(asked["max_tokens"], asked.get("tokens_per_event", 1), asked.get("pause", 0)):
            yield data
    else:
        for data in answer(asked["max_tokens"]):
            yield data


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError, EOFError):
        while head := await reader.readuntil(b"\r\n\r\n"):
            length = re.search(rb"(?i)\ncontent-length: *(\d+)", head)
            async for data in respond(head.split()[1], await reader.readexactly(int(length[1]) if length else 0)):
                writer.write(data)
                await writer.drain()
    writer.close()


async def main(address: str) -> None:
    host, port = address.split(":")
    await (await asyncio.start_server(serve, host, int(port), backlog=4096)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
