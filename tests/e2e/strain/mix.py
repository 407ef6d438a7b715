"""The soak's traffic: every kind of request, from callers that behave and callers that do not."""

import asyncio
import json
import random
import ssl
import uuid
from collections import Counter
from dataclasses import replace

import dialects
from caller import Connection, Reply, Request
from dialects import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES, ask
from issuer import unsigned_token
from outcomes import crowd, guarded, judge

REWORDINGS = (
    "How do I change my shipping address for order {}?",
    "Hi, how can I change my shipping address for order {}",
)
MODELS = ["simulated", "simulated", "default", "auto", "split"]
# A model of each pool of engines.
POOLS = ("simulated", "small", "split")
MISTAKES = [
    ("invalid_request", Request(CHAT, b'{"model": "simulated", "messages": [')),
    ("invalid_request", Request(MESSAGES, b"[" * 1000)),
    ("unknown_route", Request("/v1/nothing", b"{}")),
    ("model_not_found", ask(model="nothing")),
    ("invalid_api_key", ask(headers={"x-api-key": "wrong"})),
    ("invalid_api_key", ask(headers={"x-api-key": f"{unsigned_token('only', 'pod-1')}.AAAA"})),
    ("body_too_large", ask("word" * (1 << 20))),
]


class Mix:
    """Each answer is compared with that of `reference`, an engine that has no faults."""

    def __init__(self, url: str, tls: ssl.SSLContext, reference: str, tokens: list[str]) -> None:
        self.url, self.tls, self.reference, self.tokens = url, tls, reference, tokens
        self.random, self.outcomes = random.Random(0), Counter[str]()
        self.recent: list[Request] = []
        self.idle: list[Connection] = []

    async def fill(self) -> Counter[str]:
        """Brings the prefix indexes, session tables, caches and tenants to their bounds, which would take an hour.

        Each pool has an index, where a prompt takes its full room only once it has been seen twice. It also has a
        table with room for under 10,000 sessions.
        """

        async def attempt(number: int) -> str:
            prompt = random.Random(number // 2).randbytes(50_000).hex()
            headers = {"x-tenant": f"early-{number // 2}", "idempotency-key": str(number)}
            request = ask(prompt, 1 + number % 2, headers=headers, model=POOLS[number // 2 % 3], temperature=0)
            return judge(request, await self._exchange(request))

        async def begin_session(number: int) -> str:
            headers = {"x-tenant": f"early-{number % 50}"}
            request = ask(self.random.randbytes(6000).hex(), 1, headers=headers, model=POOLS[number % 3], temperature=1)
            return judge(request, await self._exchange(request))

        outcomes = await crowd(6000, 2, attempt) + await crowd(24_000, 8, begin_session)
        self._close_idle()
        return outcomes

    async def run(self, seconds: float, rate: float) -> None:
        clock = asyncio.get_running_loop().time
        due, end = clock(), clock() + seconds
        async with asyncio.TaskGroup() as tasks:
            while (due := due + self.random.expovariate(rate)) < end:
                await asyncio.sleep(due - clock())
                tasks.create_task(self._visit())
        self._close_idle()

    def _close_idle(self) -> None:
        while self.idle:
            self.idle.pop().close()

    async def _visit(self) -> None:
        [visit] = self.random.choices(
            [self._fresh, self._repeat, self._reword, self._err, self._leave], [11, 3, 2, 1, 3]
        )
        outcome = await guarded(visit())
        self.outcomes[outcome] += 1

    def _request(self) -> Request:
        pick, chance = self.random.choice, self.random.random
        [size] = self.random.choices([100, 4000, 60_000, 2_500_000], [50, 40, 9, 1])
        prompt = f"Rule {pick(range(8))}. " * (size // 32) + self.random.randbytes(int(size * chance() / 2)).hex()
        keys = 3 * ["chat"] + ["batch", "thrifty", "poor", pick(self.tokens)]
        headers = pick([{"x-api-key": key} for key in keys] + [{}, {}])
        headers = headers or {"x-tenant": uuid.uuid4().hex}
        headers |= {name: uuid.uuid4().hex for name in ("idempotency-key", "x-sluicegate-session") if chance() < 0.25}
        headers |= {"x-sluicegate-timeout": "200ms"} if chance() < 0.02 else {}
        path = pick([CHAT, CHAT, CHAT, COMPLETIONS, MESSAGES, RESPONSES, EMBEDDINGS])
        more = {} if path == EMBEDDINGS else {"stream": chance() < 0.6, "temperature": pick([0, 1])}
        request = ask(prompt, pick([1, 8, 16, 32, 100]), path, headers, model=pick(MODELS), **more)
        self.recent = [*self.recent[-30:], request]
        return replace(request, chunked=chance() < 0.2)

    async def _fresh(self) -> str:
        request = self._request()
        return await self._checked(request, [request])

    async def _repeat(self) -> str:
        request = self.random.choice(self.recent or [self._request()])
        return await self._checked(request, [request])

    async def _reword(self) -> str:
        order = int(asyncio.get_running_loop().time()) % 10_000
        alike = [ask(it.format(order), 8, headers={"x-api-key": "chat"}, temperature=0) for it in REWORDINGS]
        return await self._checked(self.random.choice(alike), alike)

    async def _err(self) -> str:
        code, request = self.random.choice(MISTAKES)
        request = replace(request, headers={"x-api-key": "chat"} | request.headers)
        outcome = judge(request, await self._exchange(request))
        return outcome if outcome in (code, "rate_limited", "too_many_concurrent") else f"{outcome} FOR {code}"

    async def _leave(self) -> str:
        with await Connection.open(self.url, self.tls) as connection:
            if self.random.random() < 0.5:
                connection.reset_on_close()
            pace = self.random.choice([(64 << 10, 0), (256, 0.01)])
            exchange = asyncio.create_task(connection.exchange(self._request(), *pace))
            await asyncio.wait([exchange], timeout=10 ** self.random.uniform(-4, 0))
            exchange.cancel()
            await asyncio.gather(exchange, return_exceptions=True)
        return "hung up"

    async def _exchange(self, request: Request) -> Reply:
        connection = self.idle.pop(0) if self.idle else await Connection.open(self.url, self.tls)
        try:
            reply = await connection.exchange(request)
        except BaseException:
            connection.close()
            raise
        if reply.status == 200 and len(self.idle) < 16 and self.random.random() < 0.9:
            self.idle.append(connection)
        else:
            connection.close()
        return reply

    async def _checked(self, request: Request, alike: list[Request]) -> str:
        reply = await self._exchange(request)
        if (outcome := judge(request, reply)) != "ok":
            return outcome
        rights = [await self._right_answer(it) for it in alike]
        return "ok" if dialects.text(request.path, reply) in rights else "WRONG TEXT"

    async def _right_answer(self, request: Request) -> str:
        body = json.dumps(json.loads(request.body) | {"stream": False}).encode()
        with await Connection.open(self.reference) as connection:
            return dialects.text(request.path, await connection.exchange(Request(request.path, body)))
