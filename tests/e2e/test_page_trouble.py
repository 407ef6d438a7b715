"""The live page in an outage, a hang and a slow start, beside what /metrics says of each."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from browsing import card, photograph
from parts import Engine, Gateway
from playwright.sync_api import expect

TTFT = 'pool="p",result="missed",target="ttft"'


def stream(gateway, tokens=5, words=1, **options):
    client = gateway.openai().with_options(max_retries=0, **options)
    messages = [{"role": "user", "content": "word" * words}]
    return list(client.chat.completions.create(model="m", messages=messages, max_tokens=tokens, stream=True))


def look(page, name):
    """In each scheme and width, the verdict is in sight and nothing is wider than the window."""
    for scheme, width in [("light", 1280), ("dark", 1280), ("light", 380)]:
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        expect(page.locator("#bottleneck strong").first).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        photograph(page, f"{name}-{scheme}-{width}")


def expect_trouble(page, verdict, backend):
    expect(page.locator("#bottleneck.hurts strong").first).to_have_text(f"{verdict}.")
    expect(page.locator("#bottleneck")).to_contain_text(backend)
    expect(page.locator(".figure .good")).to_have_count(0)


def test_an_outage_leads_the_page_and_names_the_backend(page, tmp_path):
    with contextlib.ExitStack() as running, Engine(tmp_path) as engine:
        policy = {"pools": {"p": {"backends": engine.url}}, "slo": {"ttft": "5s"}}
        gateway = running.enter_context(Gateway(tmp_path, policy)).ready()
        stream(gateway)
        page.goto(gateway.admin)
        expect(page.locator(".figure .good")).to_have_text("p95 meets 5\u00a0s")
        engine.kill()
        expect_trouble(page, "Outage", f"{engine.url} is down")
        assert gateway.metric("sluicegate_backend_up") == 0
        look(page, "outage")
        page.get_by_role("link", name="Plan").click()
        expect(page.locator("#problems")).to_contain_text("no usable backend")


def test_a_hang_is_a_miss_while_it_lasts(page, tmp_path):
    with Engine(tmp_path, "--fault", "stall") as engine, ThreadPoolExecutor() as background:
        policy = {"pools": {"p": {"backends": engine.url}}, "slo": {"ttft": "1s"}}
        with Gateway(tmp_path, policy).ready() as gateway:
            page.goto(gateway.admin)
            waiting = background.submit(stream, gateway, timeout=14)
            expect_trouble(page, "Stalled", f"waiting on {engine.url}")
            expect(card(page, "Time to first token")).to_contain_text("0 met, 0 missed, 1 open and overdue")
            expect(card(page, "Backends").locator(".bad")).to_have_text("stalled")
            expect(card(page, "Still open")).to_contain_text("no token")
            assert gateway.metric("sluicegate_slo_overdue_requests") == 1
            look(page, "hang")

            with pytest.raises(openai.APITimeoutError):
                waiting.result()
            expect(card(page, "Time to first token")).to_contain_text("0 met, 1 missed, 0 open")
            expect_trouble(page, "Stalled", engine.url)
            assert gateway.metric(f"sluicegate_slo_requests_total{{{TTFT}}}") == 1


def test_a_slow_first_token_and_a_resumed_stream_are_found(page, tmp_path):
    with Engine(tmp_path, "--prefill-rate", "2000", "--fault", "reset,after=8") as engine, Engine(tmp_path) as spare:
        pool = {"backends": [engine.url, spare.url], "routing": "round_robin"}
        with Gateway(tmp_path, {"pools": {"p": pool}, "slo": {"ttft": "1s"}}).ready() as gateway:
            for options in 2 * [{"words": 3000}] + 2 * [{"tokens": 20}]:
                stream(gateway, **options)
            page.goto(gateway.admin)
            expect(page.locator("#bottleneck.hurts strong").first).to_have_text("Prefill-bound.")
            missed = gateway.metric(f"sluicegate_slo_requests_total{{{TTFT}}}")
            expect(card(page, "Time to first token")).to_contain_text(f"{4 - missed:.0f} met, {missed:.0f} missed")
            slowest = card(page, "Slowest first tokens").locator(".request").first
            expect(slowest.locator(".bad")).to_have_text(re.compile(r"first token 1\.\d+\ss"))
            resumed = card(page, "Recently resumed").locator(".request")
            expect(resumed).to_have_count(int(gateway.metric('sluicegate_attempts_total{pool="p",purpose="resume"')))
            expect(resumed.first).to_contain_text(re.compile(f"{engine.url} failed with .*→ Resumed"))
            look(page, "resumed")


def test_updates_keep_a_selection_and_a_scroll_position_and_say_when_they_stop(page, tmp_path):
    with Engine(tmp_path) as engine:
        policy = {"pools": {"p": {"backends": engine.url}}, "tenants": {"x" * 120: {"api_keys": "unused"}}}
        with Gateway(tmp_path, policy).ready() as gateway:
            stream(gateway)
            page.set_viewport_size({"width": 380, "height": 800})
            page.goto(gateway.admin)
            table, trace = card(page, "Backends").locator(".scroll"), card(page, "Slowest requests").locator("code")
            table.evaluate("it => it.scrollLeft = 90")
            trace.select_text()
            trace_id = trace.inner_text()
            for _ in range(6):
                stream(gateway, tokens=12)
            expect(card(page, "Pools and tenants").locator("td").nth(1)).to_have_text("7")
            assert page.evaluate("String(getSelection())") == trace_id
            assert table.evaluate("it => it.scrollLeft") == 90
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

            gateway.file.write_text(json.dumps(policy | {"server": {"workers": 2}}))
            expect(page.locator("#problems")).to_contain_text("need a restart: server.workers")
        page.locator("footer").scroll_into_view_if_needed()
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        expect(page.get_by_role("alert")).to_be_in_viewport()


def test_the_address_holds_the_filters_and_a_pool_filter_keeps_refusals(page, tmp_path):
    with Engine(tmp_path) as engine:
        tenants = {"a": {"api_keys": "unused", "limits": {"requests": "1/h"}}}
        with Gateway(tmp_path, {"pools": {"p": {"backends": engine.url}}, "tenants": tenants}).ready() as gateway:
            stream(gateway)
            with pytest.raises(openai.RateLimitError):
                stream(gateway)
            page.goto(gateway.admin)
            for label, value in {"Pool": "p", "Tenant": "a", "Last": "900"}.items():
                page.locator("#view").get_by_label(label).select_option(value)
            page.get_by_role("link", name="Plan").click()
            page.get_by_role("link", name="Live").click()
            page.reload()
            assert "#live?pool=p&tenant=a&window=900" in page.url
            expect(page.locator("#view [name=window]")).to_have_value("900")
            expect(page.locator("#live-tab")).to_contain_text("before a pool was chosen: rate_limited\u00a01")
            expect(card(page, "Recent failures")).to_contain_text("rate_limited")
