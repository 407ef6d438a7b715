"""Three gateways that share a real Valkey, in front of a simulated engine."""

import http.client
import json
import signal
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from parts import PARTS, Authority, Engine, Gateway, Valkey, eventually, free_address, run


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def code(self):
        return json.loads(self.body)["error"]["code"]


def post(url, body=None, headers=None):
    connection = http.client.HTTPConnection(url.split("/")[2], timeout=60)
    try:
        connection.request("POST", "/" + url.split("/", 3)[3], json.dumps(body) if body else None, headers or {})
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())
    finally:
        connection.close()


def ask(gateway, key=None, question="hi", headers=None, **more):
    body = {"model": "simulated", "messages": [{"role": "user", "content": question}], "max_tokens": 1} | more
    return post(f"{gateway.url}/v1/chat/completions", body, (headers or {}) | ({"idempotency-key": key} if key else {}))


def together(work, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def valkey(stack, tmp_path):
    return stack.enter_context(Valkey(tmp_path))


@pytest.fixture
def engine(stack, tmp_path):
    return stack.enter_context(Engine(tmp_path, "--seats", "100", "--decode-rate", "100"))


@pytest.fixture
def fleet(stack, tmp_path, engine, valkey):
    def start(count=3, store=None, **sections):
        # On two busy cores, the default timeout would be a test of the machine.
        store = {"url": f"redis://{valkey.address}", "timeout": "2s"} | (store or {})
        policy = {"pools": {"p": {"backends": engine.url, "concurrency": 100}}, "store": store} | sections
        return [stack.enter_context(Gateway(tmp_path, policy)).ready() for _ in range(count)]

    return start


def flood(gateways, seconds, **request):
    """The answers that succeeded, and the time from the first answer to the last request.

    A full bucket gains nothing before the first admission, and nobody spends what it gains after the last request.
    """

    def caller(gateway):
        calls = []
        while (sent := time.monotonic()) < until:
            calls.append((sent, ask(gateway, **request), time.monotonic()))
        return calls

    until = time.monotonic() + seconds
    sent, answers, answered = zip(*(call for calls in together(caller, gateways * 2) for call in calls), strict=True)
    assert {answer.status for answer in answers} == {200, 429}
    return [answer for answer in answers if answer.status == 200], max(sent) - min(answered)


def test_a_budget_of_requests_holds_for_the_fleet(fleet):
    served, seconds = flood(fleet(limits={"requests": {"rate": "20/s", "burst": 20}}), 6)
    print(f"{len(served)} requests of {20 + 20 * seconds:.1f}")
    assert len(served) == pytest.approx(20 + 20 * seconds, rel=0.05)


def test_a_tenants_budget_of_tokens_holds_for_the_fleet(fleet):
    tenants = {name: {"api_keys": name, "limits": {"tokens": {"rate": "500/s", "burst": 500}}} for name in "ab"}
    gateways = fleet(tenants=tenants)
    served, seconds = flood(gateways, 6, question="word " * 10, max_tokens=5, headers={"x-api-key": "a"})
    spent = sum(json.loads(answer.body)["usage"]["total_tokens"] for answer in served)
    print(f"{spent} tokens of {500 + 500 * seconds:.0f}")
    assert spent == pytest.approx(500 + 500 * seconds, rel=0.05)
    assert ask(gateways[0], max_tokens=400, headers={"x-api-key": "b"}).status == 200


def test_a_limit_on_concurrency_holds_for_the_fleet_and_outlives_a_dead_gateway(fleet, engine):
    gateways = fleet(limits={"concurrent": 2})
    answers = together(lambda gateway: ask(gateway, max_tokens=200), gateways * 2)
    assert Counter(answer.status for answer in answers) == {200: 2, 429: 4}
    with ThreadPoolExecutor(2) as threads:
        for _ in range(2):
            threads.submit(ask, gateways[0], max_tokens=10_000)
        eventually(lambda: engine.requests() == 4)
        gateways[0].kill()
    assert ask(gateways[1]).code == "too_many_concurrent"
    eventually(lambda: ask(gateways[1]).status == 200, 20)


@pytest.mark.parametrize("stream", [False, True])
def test_one_key_makes_one_generation(fleet, engine, stream):
    gateways = fleet()
    answers = together(lambda gateway: ask(gateway, "k", max_tokens=100, stream=stream), gateways * 4)
    answers += [ask(gateway, "k", max_tokens=100, stream=stream) for gateway in gateways]
    assert {(answer.status, answer.body) for answer in answers} == {(200, answers[0].body)}
    assert engine.requests() == 1
    assert [answer.headers["idempotent-replayed"] for answer in answers].count(None) == 1
    assert {ask(gateway, "k", "another").code for gateway in gateways} == {"idempotency_key_reused"}


def test_the_claim_of_a_gateway_that_died_expires(fleet, engine):
    doomed, survivor = fleet(2)
    with ThreadPoolExecutor(2) as threads:
        threads.submit(ask, doomed, "k", max_tokens=300)
        eventually(lambda: engine.requests() == 1)
        repeat = threads.submit(ask, survivor, "k", max_tokens=300)
        doomed.kill()
        assert repeat.result().status == 200 and engine.requests() == 2


def test_a_generation_goes_on_for_a_repeat_that_waits_elsewhere(fleet, engine):
    first, second = fleet(2, idempotency={"linger": "1s"})
    body = {"model": "simulated", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 400}
    leaving = http.client.HTTPConnection(first.url.removeprefix("http://"))
    leaving.request("POST", "/v1/chat/completions", json.dumps(body), {"idempotency-key": "k"})
    eventually(lambda: engine.requests() == 1)
    leaving.close()
    assert ask(second, "k", max_tokens=400).status == 200 and engine.requests() == 1


def test_cache_hits_and_purges_are_shared_within_a_prefix(fleet, engine, valkey):
    def cached(gateway, **more):
        return ask(gateway, temperature=0, **more).headers["cache-status"].removeprefix("sluicegate; ")

    gateways = fleet(cache={"exact": {}}, limits={"requests": "1000/h", "tokens": "1M/h", "concurrent": 9})
    [stranger] = fleet(1, {"prefix": "other"}, cache={"exact": {}})
    assert cached(gateways[0]) == "fwd=miss"
    assert (cached(gateways[1]), cached(gateways[2], stream=True), engine.requests()) == ("hit", "hit", 1)
    assert (cached(stranger), cached(gateways[1], headers={"x-api-key": "else"})) == ("fwd=miss", "fwd=miss")

    assert post(f"{gateways[1].admin}/cache/purge").status == 200
    assert [cached(gateway) for gateway in [*gateways, stranger]] == ["fwd=miss", "hit", "hit", "hit"]
    ask(gateways[0], "k")
    keys = valkey.ask("keys", "sluicegate:*").split()
    assert {key.split(":")[2] for key in keys} >= {"answer", "purges", "requests", "tokens", "idempotency"}
    assert all(key.startswith("sluicegate:v1:") and valkey.ask("pttl", key) != "-1" for key in keys)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_losing_the_store_under_load_fails_no_request(fleet, valkey, stack, tmp_path, fate):
    limits = {"requests": "10k/s", "tokens": "1M/s", "concurrent": 100}
    gateways, done = fleet(store={"timeout": "200ms"}, limits=limits, cache={"exact": {}}), threading.Event()

    def caller(gateway):
        statuses = Counter()
        while not done.is_set():
            name = uuid.uuid4().hex
            statuses[ask(gateway, name, name[:2], temperature=0, stream=name < "8").status] += 1
        return statuses

    def store_is(up):
        eventually(lambda: all(gateway.status()["store"]["up"] == up for gateway in gateways))
        time.sleep(1)

    with ThreadPoolExecutor(9) as threads:
        callers = [threads.submit(caller, gateway) for gateway in gateways * 3]
        try:
            store_is(up=True)
            valkey.process.send_signal(fate)
            store_is(up=False)
            valkey.process.send_signal(signal.SIGCONT)
            if fate == signal.SIGKILL:
                stack.enter_context(Valkey(tmp_path, address=valkey.address))
            store_is(up=True)
        finally:
            done.set()
    statuses = sum((caller.result() for caller in callers), Counter())
    print(statuses)
    assert statuses.keys() == {200}
    assert [ask(gateway, "after").headers["idempotent-replayed"] for gateway in gateways] == [None, "true", "true"]


@pytest.mark.parametrize("fate", ["pause", "cut"])
def test_what_ends_during_an_outage_is_settled_after_it(fleet, valkey, engine, fate):
    first, second = fleet(2, {"timeout": "100ms"}, limits={"concurrent": 4})
    with ThreadPoolExecutor(4) as threads:
        answers = [threads.submit(ask, first, key, max_tokens=60) for key in "abcd"]
        eventually(lambda: engine.requests() == 4)
        if fate == "cut":
            valkey.ask("config", "set", "requirepass", "locked")
            valkey.ask("--no-auth-warning", "-a", "locked", "client", "kill", "type", "normal")
        else:
            valkey.process.send_signal(signal.SIGSTOP)
        bodies = [answer.result().body for answer in answers]
    time.sleep(1)
    valkey.process.send_signal(signal.SIGCONT)
    valkey.ask("--no-auth-warning", "-a", "locked", "config", "set", "requirepass", "")
    # Sooner than the leases would expire.
    eventually(lambda: valkey.ask("keys", "*:concurrent:*") == "" and second.status()["store"]["up"], 5)
    assert [ask(second, key, max_tokens=60).body for key in "abcd"] == bodies


def test_tokens_that_a_late_answer_took_are_given_back(fleet, valkey):
    [gateway] = fleet(1, {"timeout": "200ms"}, limits={"tokens": "1000/day"})
    assert ask(gateway).status == 200
    valkey.process.send_signal(signal.SIGSTOP)
    assert ask(gateway, question="word" * 500).status == 200
    valkey.process.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    assert float(valkey.ask("hget", "sluicegate:v1:tokens:{all}", "balance")) > 950


def test_a_full_store_stays_in_use_and_says_why_it_fails(fleet, valkey):
    [gateway] = fleet(1, limits={"requests": "100/s"})
    valkey.ask("config", "set", "maxmemory", "1")
    assert ask(gateway).status == 200
    status = gateway.status()["store"]
    assert status["up"] and "maxmemory" in status["problem"]


def test_without_the_store_a_spent_budget_stays_spent_or_all_is_refused(fleet, valkey):
    [local] = fleet(1, limits={"requests": "2/h"})
    [strict] = fleet(1, {"on_failure": "refuse"}, limits={"requests": "2/h"})
    assert (ask(strict).status, ask(local).status) == (200, 200)
    valkey.kill()
    assert (ask(strict).code, ask(local).code) == ("store_unavailable", "rate_limited")


def test_a_store_under_tls_with_a_password_and_what_can_be_wrong_with_it(fleet, stack, tmp_path):
    ours, theirs, address = Authority(tmp_path, "ours"), Authority(tmp_path, "theirs"), free_address()
    (cert, key), client = (
        ours.issue("valkey", "IP:127.0.0.1"),
        dict(zip(["cert", "key"], ours.issue("us"), strict=True)),
    )
    flags = (
        f"--tls-port {address.split(':')[1]} --tls-cert-file {cert} --tls-key-file {key} --tls-ca-cert-file {ours.cert}"
    )
    users = "--requirepass p@ss --user weak on >weak ~* +ping"
    stack.enter_context(Valkey(tmp_path, *flags.split(), *users.split()))
    for login, tls, cause in [
        (":p%40ss@", client, None),
        (":wrong@", client, "refused the user name or password"),
        ("", client, "requires a password"),
        ("weak:weak@", client, "lacks a permission"),
        (":p%40ss@", {}, "requires a client certificate"),
        (":p%40ss@", client | {"ca": theirs.cert}, "unknown issuer"),
    ]:
        [gateway] = fleet(1, {"url": f"rediss://{login}{address}/2", "tls": {"ca": ours.cert} | tls})
        problem = gateway.status()["store"]["problem"]
        assert cause in problem if cause else problem is None
        assert "p@ss" not in gateway.log.read_text()


def test_keys_spread_over_a_cluster(fleet, engine, stack, tmp_path):
    def node(name):
        flags = f"--cluster-enabled yes --cluster-config-file {name}.conf --cluster-port {free_address().split(':')[1]}"
        return stack.enter_context(Valkey(tmp_path, *flags.split()))

    nodes = [node(name) for name in "abc"]
    run(PARTS / "valkey/bin/valkey-cli", "--cluster", "create", *(node.address for node in nodes), "--cluster-yes")
    eventually(lambda: all("cluster_state:ok" in node.ask("cluster", "info") for node in nodes))
    gateways = fleet(store={"url": f"redis://{nodes[0].address}", "on_failure": "refuse"}, limits={"requests": "90/h"})
    assert {ask(gateway, f"key-{number}").status for number in range(30) for gateway in gateways} == {200}
    assert (engine.requests(), ask(gateways[0]).code) == (30, "rate_limited")
    assert all(int(node.ask("dbsize")) > 0 for node in nodes)


@pytest.mark.parametrize("fate", ["refused", "applied but unanswered"])
def test_settlements_that_an_outage_interrupts_are_applied_once(fleet, valkey, fate):
    [gateway] = fleet(1, limits={"tokens": {"rate": "1/day", "burst": 100_000}})
    request = {"model": "m", "prompt": "word", "max_tokens": 8000, "stream": True}
    streams = [gateway.openai().completions.create(**request) for _ in range(10)]
    [key] = valkey.ask("keys", "*tokens*").split()

    def charged():
        return 100_000 - float(valkey.ask("hget", key, "balance"))

    assert charged() > 80_000
    if fate == "refused":
        valkey.ask("acl", "setuser", "default", "-@scripting")
        valkey.ask("client", "kill", "type", "normal")
    else:
        valkey.process.send_signal(signal.SIGSTOP)
    for stream in streams:
        stream.close()
    eventually(lambda: gateway.status()["in_flight"] == 0 and not gateway.status()["store"]["up"])
    time.sleep(11)
    valkey.process.send_signal(signal.SIGCONT)
    valkey.ask("acl", "setuser", "default", "+@all")

    records = [json.loads(line) for line in gateway.log.read_text().splitlines() if line.startswith("{")]
    used = sum(record["input_tokens"] + record["output_tokens"] for record in records)
    eventually(lambda: gateway.status()["store"]["up"] and charged() < 2 * used)
    time.sleep(2)
    assert charged() == pytest.approx(used, abs=1)


def test_a_read_only_replica_is_reported_as_down(fleet, valkey, stack, tmp_path):
    replica = stack.enter_context(Valkey(tmp_path, "--replicaof", "127.0.0.1", valkey.port))
    [gateway] = fleet(1, store={"url": f"redis://{replica.address}"})
    eventually(lambda: "read-only replica" in gateway.status()["store"]["problem"])
    assert not gateway.status()["store"]["up"]
    replica.ask("replicaof", "no", "one")
    eventually(lambda: gateway.status()["store"]["up"])
