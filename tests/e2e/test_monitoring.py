"""The dashboard and the alerts, against a real Prometheus that scrapes the demo."""

import json
import re
from pathlib import Path
from urllib.parse import quote

import pytest
from parts import PARTS, Demo, Gateway, Program, eventually, free_address, get, run

BIN = PARTS / "prometheus/usr/bin"
MONITORING = Path(__file__).parents[2] / "deploy/monitoring"


@pytest.fixture(scope="module")
def demo(folder):
    with Demo(folder) as demo:
        eventually(lambda: 'kind="cached"' in get(f"{demo.admin}/metrics"))
        yield demo


def test_promtool_passes_the_metrics_and_the_alerts(demo, folder):
    away = {"pools": {"p": {"discover": {"dns": f"{free_address()}"}}}, "store": {"url": free_address()}}
    away |= {
        "jwt": {"issuer": f"http://{free_address()}", "audience": "a"},
        "tenants": {},
        "prices": {"*": {"input": 1}},
    }
    away |= {"limits": {"cost": "1/month"}, "server": {"data_dir": "monitored"}, "batches": {}}
    with Gateway(folder, away) as gateway:
        scrapes = [get(f"{admin}/metrics") for admin in (demo.admin, gateway.ready().admin)]
    for scrape in scrapes:
        run(BIN / "promtool", "check", "metrics", stdin=scrape)
    run(BIN / "promtool", "check", "rules", MONITORING / "alerts.yaml")
    run(BIN / "promtool", "test", "rules", Path(__file__).with_name("alerts.yaml"))
    exported = set(re.findall(r"sluicegate_\w+", "".join(scrapes)))
    assert set(re.findall(r"sluicegate_\w+", (MONITORING / "alerts.yaml").read_text())) <= exported


def test_every_query_of_the_dashboard_returns_data(demo, tmp_path):
    def has_data(query):
        query = query.replace("$__rate_interval", "1m").replace("$pool", ".*").replace("$position", ".*")
        results = json.loads(get(f"http://{address}/api/v1/query?query={quote(query)}"))["data"]["result"]
        return any(result["value"][1] != "NaN" for result in results)

    job = {"job_name": "demo", "static_configs": [{"targets": [demo.admin.removeprefix("http://")]}]}
    (tmp_path / "config").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    address, dashboard = free_address(), json.loads((MONITORING / "dashboard.json").read_text())
    flags = f"--config.file {tmp_path}/config --storage.tsdb.path {tmp_path}/data --web.listen-address {address}"
    with Program(tmp_path / "log", BIN / "prometheus", *flags.split()):
        queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
        for query in queries:
            assert eventually(lambda query=query: has_data(query))
    assert len(queries) > len(dashboard["panels"])
