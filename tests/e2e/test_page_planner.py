"""The live page's planner."""

import json

from browsing import photograph
from parts import SLUICEGATE, Engine, Gateway, run
from playwright.sync_api import expect


def test_typed_values_survive_a_fill_a_reload_and_an_outage_and_can_be_exported(page, tmp_path):
    with Engine(tmp_path) as engine, Gateway(tmp_path, {"pools": {"p": {"backends": engine.url}}}).ready() as gateway:
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.route("**/page/fields?", lambda route: route.abort(), times=2)
        page.goto(f"{gateway.admin}/#plan")
        expect(page.locator("#estimate")).to_contain_text("There is no estimate")
        expect(page.locator("#origin")).to_contain_text("this is an example")

        page.locator("[name=input_tokens]").fill("2,048")
        page.locator("[name=prefill_rate]").fill("4,500/s")
        expect(page.locator("#estimate")).to_contain_text("prefill 455\u00a0ms")
        list(gateway.openai().completions.create(model="m", prompt="hello", max_tokens=8, stream=True))
        page.reload()
        page.get_by_role("button", name="Fill in").click()
        expect(page.locator("#origin")).to_contain_text("What you typed is kept: input tokens, prefill rate.")
        expect(page.locator("[name=input_tokens]")).to_have_value("2,048")
        expect(page.locator("[name=output_tokens]")).to_have_value("8")

        page.get_by_text("Model", exact=True).click()
        page.locator("[name=model]").select_option("8b")
        expect(page.locator("#estimate")).to_contain_text("the model and the hardware change no time")
        page.get_by_text("Hardware", exact=True).click()
        page.locator("[name=hardware]").select_option("80gb")
        expect(page.locator("[name=decode_rate]")).to_have_value("")
        expect(page.locator("#estimate")).to_contain_text("do not change the prefill time")
        photograph(page, "planner")

        page.get_by_role("button", name="Copy").click()
        expect(page.get_by_role("status")).to_have_text("Copied.")
        command, text = page.evaluate("navigator.clipboard.readText()").split("\n\n", 1)
        command = f"{SLUICEGATE}{command.removeprefix('sluicegate')}"
        assert text == run("sh", "-c", command)
        for name, parse in [("CSV", str), ("JSON", json.loads)]:
            with page.expect_download() as download:
                page.locator("#plan-tab").get_by_role("button", name=f"Download {name}").click()
            assert parse(download.value.path().read_text()) == parse(run("sh", "-c", f"{command} --format {name}"))
        page.emulate_media(media="print")
        expect(page.locator("#inputs")).to_be_hidden()
        expect(page.locator("#estimate")).to_be_visible()
