"""The live page and a trial's report, in headless Chromium."""

import contextlib
import json
import re
import time

import openai
import pytest
from batch_run import CHAT, line, question
from browsing import PICTURES, card, photograph
from parts import SLUICEGATE, Demo, Engine, Gateway, Program, eventually, run
from playwright.sync_api import Error as BrowserError
from playwright.sync_api import expect


@pytest.mark.parametrize(
    ("verdict", "engine", "pool", "load"),
    [
        ("Queue-bound", "--seats 2", {"concurrency": 2}, "--concurrency 16 --output-tokens 10"),
        ("Prefill-bound", "--prefill-rate 8000", {}, "--concurrency 1 --input-tokens 4k --output-tokens 4"),
        ("Decode-bound", "--decode-rate 100", {}, "--concurrency 4 --output-tokens 40"),
    ],
)
def test_the_page_names_the_bottleneck(page, tmp_path, verdict, engine, pool, load):
    with (
        Engine(tmp_path, *engine.split()) as engine,
        Gateway(tmp_path, {"pools": {"p": {"backends": engine.url} | pool}}) as gateway,
    ):
        page.goto(gateway.ready().admin)
        expect(page.locator("#bottleneck")).to_contain_text("no requests")
        with Program(tmp_path / "bench.log", SLUICEGATE, "bench", gateway.url, "--requests", "1000", *load.split()):
            eventually(lambda: engine.requests() >= (30 if pool else 12))
            page.reload()
            expect(page.locator("#bottleneck strong").first).to_have_text(f"{verdict}.")
            photograph(page, verdict)


def test_callers_text_stays_text_and_a_trace_links_to_jaeger(page, tmp_path, jaeger):
    hostile = '<img src=x onerror="alert(1)">'
    with Engine(tmp_path) as engine:
        policy = {"pools": {"p": {"backends": engine.url, "models": "<*"}}, "tenants": {"<b>": {"api_keys": "unused"}}}
        policy["telemetry"] = {"otlp_endpoint": jaeger.otlp, "jaeger_url": jaeger.ui}
        with Gateway(tmp_path, policy) as gateway:
            for model in (hostile, f"no {hostile}"):
                with contextlib.suppress(openai.NotFoundError):
                    gateway.ready().openai().completions.create(model=model, prompt="a secret", max_tokens=2)
            page.goto(gateway.admin)
            page.locator("#view").get_by_label("Tenant").select_option("<b>")
            for title in ("Slowest requests", "Recent failures"):
                expect(card(page, title).locator(".request").filter(has_text=hostile)).to_have_count(1)
            assert page.locator("main img, main b").count() == 0 and "a secret" not in page.content()
            link = page.locator(".request a").first
            trace_id = link.inner_text()
            assert link.get_attribute("href") == f"{jaeger.ui}/trace/{trace_id}"
            assert eventually(lambda: jaeger.spans(trace_id))
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_the_demo_fills_the_page_and_the_planner(page, tmp_path):
    with Demo(tmp_path) as demo:
        page.goto(demo.ready().admin)
        expect(page.locator("#live-tab")).to_contain_text("p95 m")
        expect(page.locator("tr", has_text="coder / coding-agents")).to_be_visible()
        expect(page.locator("#live-tab")).to_contain_text(re.compile(r"coder: \d+ queued, [1-9]\d* sessions held"))
        expect(page.locator("#live-tab")).to_contain_text("of 1K this day")
        time.sleep(110 if PICTURES else 0)
        photograph(page, "page", clip={"x": 0, "y": 0, "width": 1280, "height": 890})
        backgrounds = set()
        for name, media, scheme in [
            ("light", "screen", "light"),
            ("dark", "screen", "dark"),
            ("print", "print", "dark"),
        ]:
            page.emulate_media(media=media, color_scheme=scheme)
            page.set_viewport_size({"width": 720 if name == "print" else 1280, "height": 800})
            backgrounds.add(page.locator("#bottleneck").evaluate("it => getComputedStyle(it).backgroundColor"))
            assert page.evaluate("document.body.scrollWidth <= innerWidth")
            photograph(page, name)
        assert len(backgrounds) == 2

        page.emulate_media(media="screen", color_scheme="light")
        page.set_viewport_size({"width": 1280, "height": 800})
        page.get_by_role("link", name="Plan").click()
        expect(page.locator("#inputs")).to_contain_text("Filled in from the pool chat")
        expect(page.locator("[name=replicas]")).to_have_value("3")
        photograph(page, "plan")
        for name, value in {"output_tokens": "256", "decode_rate": "85", "arrival_rate": "0"}.items():
            page.locator(f"[name={name}]").fill(value)
        expect(page.locator("#estimate")).to_contain_text("decode 3.01\u00a0s")
        page.locator("[name=slots]").fill("-1")
        expect(page.locator("[name=slots]")).to_have_attribute("aria-invalid", "true")
        assert json.loads(run(SLUICEGATE, "plan", "--from", demo.admin, "--format", "json"))["bottleneck"] == "decode"


def test_usage_and_a_batchs_progress_are_shown(page, tmp_path):
    with Engine(tmp_path, "--seats", "2") as engine:
        policy = {
            "server": {"data_dir": "data", "admin_token": "secret"},
            "pools": {"p": {"backends": engine.url}},
            "batches": {},
            "prices": {"*": {"input": 1000, "output": 2000}},
            "tenants": {"<b>search</b>": {"api_keys": "k", "limits": {"cost": "500/month"}}, "ops": {"api_keys": "o"}},
        }
        with Gateway(tmp_path, policy).ready() as gateway:
            client = gateway.openai(api_key="k")
            gateway.openai(api_key="o").chat.completions.create(**question(0, 100))
            content = "".join(line(number, question(number, 100)) for number in range(2000)).encode()
            file = client.files.create(file=("a.jsonl", content), purpose="batch")
            batch = client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
            page.goto(gateway.admin)
            expect(page.locator("tr", has_text=batch.id)).to_contain_text(
                re.compile(r"<b>search</b>\s[1-9]\d?%.*running")
            )
            expect(page.locator("#live-tab")).to_contain_text("of 500 this month")
            photograph(page, "batches")

            page.get_by_role("link", name="Usage").click()
            page.get_by_label("Admin token").fill("secret")
            page.get_by_role("button", name="Refresh").click()
            expect(page.locator("#usage-report tr")).to_have_count(4)
            photograph(page, "usage")
            page.locator("#usage-query").get_by_label("Tenant", exact=True).fill("ops")
            with page.expect_download() as download:
                page.get_by_role("button", name="Download CSV").click()
            [_, row] = download.value.path().read_text().splitlines()
            assert row.startswith("ops,simulated,1,")


def test_a_trial_compares_llama_cpp_with_a_gateway_before_it(page, tmp_path, engines, gateway):
    flags = "--concurrency 1,2 --requests 2 --input-tokens 8 --output-tokens 4 --slo-ttft 30s --format json --html"
    report = json.loads(run(SLUICEGATE, "bench", engines[0].url, gateway.url, *flags.split(), tmp_path / "trial.html"))
    for found in (report, report["compared"]):
        assert (found["model"], found["simulated"], found["highest_meeting_slo"]) == ("smol", False, 2)
        assert [(level["errors"], level["output_tokens"]) for level in found["levels"]] == [(0, 4), (0, 4)]
    page.goto(f"file://{tmp_path}/trial.html")
    expect(page.get_by_role("img")).to_have_count(4)
    expect(page.locator("header")).to_contain_text(re.compile(r"Measured on 20\d\d-.* Targets at p95: ttft 30000 ms"))
    photograph(page, "trial")


STREAM_AN_ANSWER = """async ([url, key]) => {
  const body = JSON.stringify({ messages: [{ role: "user", content: "hi" }], max_tokens: 3, stream: true });
  const headers = { authorization: `Bearer ${key}`, "content-type": "application/json" };
  const reply = await fetch(`${url}/v1/chat/completions`, { method: "POST", headers, body });
  const pieces = [];
  for await (const piece of reply.body.pipeThrough(new TextDecoderStream())) pieces.push(piece);
  return { status: reply.status, id: reply.headers.get("x-request-id"), pieces };
}"""


def test_a_page_of_another_origin_streams_an_answer(browser, tmp_path):
    with Engine(tmp_path, "--decode-rate", "4") as engine, Engine(tmp_path) as other_site, browser.new_page() as page:
        policy = {"pools": {"p": {"backends": engine.url}}, "tenants": {"web": {"api_keys": "key"}}}
        with Gateway(tmp_path, policy | {"server": {"cors": {"origins": [engine.url]}}}) as gateway:
            page.goto(f"{engine.url}/v1/models")
            answer = page.evaluate(STREAM_AN_ANSWER, [gateway.ready().url, "key"])
            assert answer["id"] and len(answer["pieces"]) > 1 and answer["pieces"][-1].endswith("[DONE]\n\n")
            assert page.evaluate(STREAM_AN_ANSWER, [gateway.url, "wrong"])["status"] == 401

            page.goto(f"{other_site.url}/v1/models")
            with pytest.raises(BrowserError, match="Failed to fetch"):
                page.evaluate(STREAM_AN_ANSWER, [gateway.url, "key"])
