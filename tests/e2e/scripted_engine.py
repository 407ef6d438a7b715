"""An engine for coding agents, with the events of vLLM's `/v1/messages` and `/v1/responses`.

A run is four turns that each write a file with the agent's shell tool, and one that ends it. The request for a turn
first asks the test, at `DIRECTOR`, what should go wrong.

Usage: scripted_engine.py PORT DIRECTOR
"""

import json
import sys
import time
import urllib.request
import uuid
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

TOOL_TURNS = 4
Event = dict[str, Any]
# An event, or the place at which a tool call may be withheld or the engine killed.
Step = Event | None


def anthropic_steps(text: str, command: str | None) -> Iterator[Step]:
    usage = {"input_tokens": 10, "output_tokens": 0}
    message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "content": [], "model": "smol"}
    yield {"type": "message_start", "message": message | {"stop_reason": None, "usage": usage}}
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
    yield None
    yield {"type": "content_block_stop", "index": 0}
    if command:
        call = {"type": "tool_use", "id": f"call_{uuid.uuid4().hex}", "name": "Bash", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps({"command": command})}
        yield {"type": "content_block_start", "index": 1, "content_block": call}
        yield {"type": "content_block_delta", "index": 1, "delta": delta}
        yield {"type": "content_block_stop", "index": 1}
    ending = {"stop_reason": "tool_use" if command else "end_turn", "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": usage | {"output_tokens": 5}}
    yield {"type": "message_stop"}


def anthropic_whole(steps: Iterator[Step]) -> Event:
    events = [step for step in steps if step]
    blocks = [event["content_block"] for event in events if "content_block" in event]
    for event in (event for event in events if event["type"] == "content_block_delta"):
        delta = event["delta"]
        blocks[event["index"]] |= (
            {"text": delta["text"]} if "text" in delta else {"input": json.loads(delta["partial_json"])}
        )
    return events[0]["message"] | events[-2]["delta"] | {"content": blocks}


def responses_steps(text: str, command: str | None) -> Iterator[Step]:
    response = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": 1, "model": "smol", "output": []}
    item = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "content": []}
    place, part = (
        {"item_id": item["id"], "output_index": 0, "content_index": 0},
        {"type": "output_text", "annotations": []},
    )
    yield {"type": "response.created", "response": response | {"status": "in_progress"}}
    yield {"type": "response.output_item.added", "output_index": 0, "item": item | {"status": "in_progress"}}
    yield {"type": "response.content_part.added", "part": part | {"text": ""}} | place
    if text:
        yield {"type": "response.output_text.delta", "delta": text} | place
    yield None
    output = [item | {"status": "completed", "content": [part | {"text": text}]}]
    yield {"type": "response.output_item.done", "output_index": 0, "item": output[0]}
    if command:
        call = {"type": "function_call", "id": f"fc_{uuid.uuid4().hex}", "call_id": f"call_{uuid.uuid4().hex}"}
        output.append(call | {"name": "exec_command", "arguments": json.dumps({"cmd": command})})
        yield {"type": "response.output_item.added", "output_index": 1, "item": output[1] | {"arguments": ""}}
        yield {"type": "response.output_item.done", "output_index": 1, "item": output[1]}
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    yield {
        "type": "response.completed",
        "response": response | {"status": "completed", "output": output, "usage": usage},
    }


class Engine(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        pages = {
            "/v1/models": json.dumps({"object": "list", "data": [{"id": "smol", "owned_by": "vllm"}]}),
            "/metrics": f"vllm:generation_tokens_total {time.monotonic()}\n",
        }
        self.reply(200, pages.get(self.path, ""))

    def do_POST(self) -> None:
        request, path = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.path.split("?")[0]
        if path not in ("/v1/messages", "/v1/responses"):
            return self.reply(404, "{}")
        is_anthropic = path == "/v1/messages"
        history = request["messages" if is_anthropic else "input"]
        turn = json.dumps(history).count('"type": "tool_result"' if is_anthropic else '"type": "function_call_output"')
        is_agent = bool(request.get("tools"))
        with urllib.request.urlopen(f"{sys.argv[2]}/{sys.argv[1]}/{turn if is_agent else 'other'}") as answer:
            fault = json.load(answer)
        if fault.get("status"):
            return self.reply(fault["status"], json.dumps({"error": {"message": "busy", "code": fault["status"]}}))

        command = f"echo done >> turn-{turn}" if is_agent and turn < TOOL_TURNS else None
        is_continuation = not is_anthropic and history[-1].get("status") == "in_progress"
        text = "" if is_continuation else "Working." if command else "All finished."
        steps = (anthropic_steps if is_anthropic else responses_steps)(text, command)
        if not request.get("stream"):
            return self.reply(200, json.dumps(anthropic_whole(steps)))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream; charset=utf-8")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        sequence = 0
        for step in steps:
            if step is None:
                time.sleep(fault.get("silence", 0))
                continue
            step, sequence = step if is_anthropic else step | {"sequence_number": sequence}, sequence + 1
            frame = f"event: {step['type']}\ndata: {json.dumps(step)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(frame), frame))
        self.wfile.write(b"0\r\n\r\n")

    def reply(self, status: int, body: str) -> None:
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Engine).serve_forever()
