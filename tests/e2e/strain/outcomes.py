"""Names what became of a request: `ok`, an error's documented code, or in capitals, something that must not happen."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

import dialects
from caller import PIECE, Connection, Reply, Request

_ROWS = re.findall(
    r"^\| (\d{3}) \| (`.*?) \|", (Path(__file__).parents[3] / "docs/reference/http.md").read_text(), re.MULTILINE
)
STATUS_OF = {code: int(status) for status, codes in _ROWS for code in re.findall(r"`(\w+)`", codes)}
del STATUS_OF["internal_error"]
PATIENCE = 60


def judge(request: Request, reply: Reply) -> str:
    try:
        if reply.status != 200:
            return _refusal(reply)
        for event in dialects.events(reply)[-2:] if dialects.is_stream(reply) else []:
            if event.get("error") or event.get("type") in ("error", "response.failed"):
                return "error event"
        text = dialects.text(request.path, reply)
    except (ValueError, LookupError):
        return f"MALFORMED {reply.status} {reply.body[-120:]!r}"
    is_whole = request.path == dialects.EMBEDDINGS or len(text) == request.tokens * dialects.TOKEN_BYTES
    return "ok" if is_whole else "WRONG LENGTH"


def _refusal(reply: Reply) -> str:
    error = json.loads(reply.body)["error"]
    if STATUS_OF.get(error.get("code")) == reply.status and error["message"]:
        return error["code"]
    return f"engine's {reply.status}" if "x-simulated" in reply.headers else f"UNDOCUMENTED {reply.status} {error}"


async def guarded(attempt: Awaitable[str]) -> str:
    try:
        async with asyncio.timeout(PATIENCE):
            return await attempt
    except TimeoutError:
        return "HUNG"
    except ConnectionRefusedError:
        return "NOT LISTENING"
    except (OSError, EOFError):
        return "CUT OFF"


async def call(url: str, request: Request, piece: int = PIECE, pause: float = 0) -> str:
    """One request, on a connection of its own."""

    async def attempt() -> str:
        with await Connection.open(url) as connection:
            return judge(request, await connection.exchange(request, piece, pause))

    return await guarded(attempt())


async def crowd(count: int, at_once: int, attempt: Callable[[int], Awaitable[str]]) -> Counter[str]:
    """The outcomes of attempts that are numbered from 0."""
    outcomes, numbers = Counter[str](), iter(range(count))

    async def caller() -> None:
        for number in numbers:
            outcome = await guarded(attempt(number))
            outcomes[outcome] += 1

    await asyncio.gather(*(caller() for _ in range(at_once)))
    return outcomes
