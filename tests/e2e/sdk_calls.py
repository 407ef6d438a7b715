"""The same question on each generating route, through the official SDKs, to the engines' stand-in model."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

ROUTES = ["chat", "completions", "responses", "messages"]
CALL = '<tool_call>\n{"name": "open_gate", "arguments": {"why": "%s"}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {"why": {"type": "string"}}}


def prompt(kind, length):
    """`<say>` scripts the stand-in's answer. Without it, each word depends on all that came before."""
    words = " ".join(["water"] * length)
    return {
        "words": "Tell me about locks.",
        "characters": f"<say>{'🦩鬱' * (length // 6)}</say>",
        "text and a call": f"<say>Well, {words}.{CALL % 'a boat'}</say>",
        "a call": f"<say>{CALL % words}</say>",
        "reasoning": f"<say><think>{words}</think>Open it.</say>",
    }[kind]


CASES = [
    (route, kind)
    for route in ROUTES
    for kind in ["words", "characters", "text and a call", "a call", "reasoning"]
    if route != "completions" or kind in ("words", "characters")
]


@dataclass
class Answer:
    text: str
    reasoning: str
    calls: list
    usage: tuple
    ending: str


def extras(messages):
    """The reasoning parsers have to be told that an answer begins with reasoning."""
    thinks = "<think>" in messages[0]["content"]
    return {"temperature": 0} | ({"chat_template_kwargs": {"enable_thinking": True}} if thinks else {})


def chat(server, messages, limit, tools, stream, on_event):
    request = {"model": "smol", "messages": messages, "max_tokens": limit, "extra_body": extras(messages)}
    if tools:
        request["tools"] = [{"type": "function", "function": {"name": "open_gate", "parameters": SCHEMA}}]
    create = server.openai().chat.completions.create
    if stream:
        chunks = [on_event(chunk) for chunk in create(stream=True, stream_options={"include_usage": True}, **request)]
        assert len({chunk.id for chunk in chunks}) == 1 and not any(chunk.usage for chunk in chunks[:-1])
        choices, usage = [choice for chunk in chunks for choice in chunk.choices], chunks[-1].usage
        parts = [choice.delta for choice in choices]
    else:
        reply = create(**request)
        choices, usage, parts = reply.choices, reply.usage, [reply.choices[0].message]
    others = [part.model_extra for part in parts]
    arguments = "".join(call.function.arguments or "" for part in parts for call in part.tool_calls or [])
    return Answer(
        "".join(part.content or "" for part in parts),
        "".join(extra.get("reasoning") or extra.get("reasoning_content") or "" for extra in others),
        [json.loads(arguments)] if arguments else [],
        (usage.prompt_tokens, usage.completion_tokens),
        choices[-1].finish_reason,
    )


def completions(server, messages, limit, tools, stream, on_event):
    text = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in messages)
    request = {"model": "smol", "prompt": f"{text}<|im_start|>assistant\n", "max_tokens": limit, "temperature": 0}
    create = server.openai().completions.create
    if stream:
        chunks = [on_event(chunk) for chunk in create(stream=True, stream_options={"include_usage": True}, **request)]
    else:
        chunks = [create(**request)]
    choices, usage = [choice for chunk in chunks for choice in chunk.choices], chunks[-1].usage
    text = "".join(choice.text for choice in choices)
    return Answer(text, "", [], (usage.prompt_tokens, usage.completion_tokens), choices[-1].finish_reason)


def responses(server, messages, limit, tools, stream, on_event):
    request = {"model": "smol", "input": messages, "max_output_tokens": limit, "store": False}
    request["extra_body"] = extras(messages)
    if tools:
        request["tools"] = [{"type": "function", "name": "open_gate", "parameters": SCHEMA}]
    if stream:
        events = [on_event(event) for event in server.openai().responses.create(stream=True, **request)]
        reply = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert reply.id == events[0].response.id
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert text.strip() == reply.output_text.strip()
    else:
        reply = server.openai().responses.create(**request)
    return Answer(
        reply.output_text,
        "".join(part.text for item in reply.output if item.type == "reasoning" for part in item.content or []),
        [json.loads(item.arguments) for item in reply.output if item.type == "function_call"],
        (reply.usage.input_tokens, reply.usage.output_tokens),
        reply.status,
    )


def messages(server, messages, limit, tools, stream, on_event):
    request = {"model": "smol", "messages": messages, "max_tokens": limit, "extra_body": extras(messages)}
    if tools:
        request["tools"] = [{"name": "open_gate", "input_schema": SCHEMA}]
    if stream:
        with server.anthropic().messages.stream(**request) as events:
            for event in events:
                on_event(event)
            reply = events.get_final_message()
    else:
        reply = server.anthropic().messages.create(**request)
    usage = reply.usage
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    return Answer(
        "".join(block.text for block in reply.content if block.type == "text"),
        "".join(block.thinking for block in reply.content if block.type == "thinking"),
        [block.input for block in reply.content if block.type == "tool_use"],
        (usage.input_tokens + cached, usage.output_tokens),
        reply.stop_reason,
    )


def call(server, route, turns, limit, stream=False, tools=False, on_event=lambda event: event):
    return globals()[route](server, turns, limit, tools, stream, on_event)


def ask(server, route, kind, length, stream=True, on_event=lambda event: event, preamble=""):
    turns = [{"role": "user", "content": preamble + prompt(kind, length)}]
    return call(server, route, turns, length if kind == "words" else 4 * length + 60, stream, "call" in kind, on_event)


def together(work, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))
