"""Requests in each of the APIs, and the text of their answers."""

import json
from typing import Any

from caller import Reply, Request

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
RESPONSES, EMBEDDINGS = "/v1/responses", "/v1/embeddings"
TOKEN_BYTES = 4


def ask(
    prompt: str = "hi", tokens: int = 4, path: str = CHAT, headers: dict[str, str] | None = None, **more: Any
) -> Request:
    messages = [{"role": "user", "content": prompt}]
    body = {
        CHAT: {"messages": messages, "max_tokens": tokens},
        MESSAGES: {"messages": messages, "max_tokens": tokens},
        COMPLETIONS: {"prompt": prompt, "max_tokens": tokens},
        RESPONSES: {"input": prompt, "max_output_tokens": tokens},
        EMBEDDINGS: {"input": prompt},
    }[path]
    return Request(path, json.dumps({"model": "simulated"} | body | more).encode(), headers or {}, tokens=tokens)


def is_stream(reply: Reply) -> bool:
    return reply.headers.get("content-type", "").startswith("text/event-stream")


def events(reply: Reply) -> list[dict[str, Any]]:
    data = (line[5:].strip() for line in reply.body.split(b"\n") if line.startswith(b"data:"))
    return [{"type": "[DONE]"} if it == b"[DONE]" else json.loads(it) for it in data]


def text(path: str, reply: Reply) -> str:
    """Raises `ValueError` or `LookupError` for an answer that is malformed or has no proper end."""
    if is_stream(reply):
        *pieces, last = events(reply)
        # A response that reaches its `max_output_tokens` is `incomplete`.
        ends = {MESSAGES: ["message_stop"], RESPONSES: ["response.completed", "response.incomplete"]}
        if last.get("type") not in ends.get(path, ["[DONE]"]):
            raise ValueError("the stream has no last event")
        return "".join(map(_piece, pieces))
    answer = json.loads(reply.body)
    if path == EMBEDDINGS:
        return str(answer["data"][0]["embedding"])
    if path in (MESSAGES, RESPONSES):
        return answer.get("output", [answer])[0]["content"][0]["text"]
    return answer["choices"][0]["text"] if path == COMPLETIONS else answer["choices"][0]["message"]["content"]


def _piece(event: dict[str, Any]) -> str:
    if "choices" in event:
        return "".join(it.get("text") or it.get("delta", {}).get("content") or "" for it in event["choices"])
    delta = event.get("delta", "")
    return delta if isinstance(delta, str) else delta.get("text", "")
