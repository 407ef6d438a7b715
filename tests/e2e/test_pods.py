"""Real Pods from the shipped components: an application, its client sidecar, engine sidecars and simulated engines."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import yaml
from cluster import DEPLOY, Cluster, only, overlay
from node import Node
from parts import PARTS, SLUICEGATE, eventually, get, run

pytestmark = pytest.mark.pods
IMAGES = [{"name": "sluicegate", "newName": "localhost/sluicegate", "newTag": "1"}]
TOKENS = 400

# Eight callers, each with one 8 s stream after another. On SIGTERM each finishes its stream, and makes one more.
CALLERS = r"""
ask() {
  /busybox wget -qO- --post-data "$QUESTION" http://127.0.0.1:8780/v1/chat/completions | /busybox awk '
    /"content":"[^"]/ { tokens++ } /\[DONE\]/ { done = 1 }
    END { print (done && tokens == TOKENS ? "whole" : "LOST " tokens) }'
}
for caller in 1 2 3 4 5 6 7 8; do
  (trap 'last=1' TERM; until [ -n "$last" ]; do ask; done; echo "$(ask) after SIGTERM") &
  callers="$callers $!"
  /busybox sleep 1
done
trap 'kill $callers; wait; exit' TERM
wait
""".replace("TOKENS", str(TOKENS))
QUESTION = {"model": "simulated", "messages": [{"role": "user", "content": "hi"}], "max_tokens": TOKENS, "stream": True}


def workload(example, **container):
    """The shipped example, with another program in it."""
    deployment = yaml.safe_load((DEPLOY / "examples" / example / "deployment.yaml").read_text())
    deployment["spec"]["template"]["spec"]["containers"][0] |= container
    return deployment


@pytest.fixture(scope="module")
def cluster(folder):
    with Cluster(folder) as cluster:
        cluster.start_etcd()
        cluster.start_api()
        cluster.start_controllers()
        node, root = cluster.enter_context(Node(cluster)), folder / "rootfs"
        node.load_busybox()
        run(DEPLOY / "rootfs.sh", SLUICEGATE, root)
        node.load("sluicegate", root, "/usr/local/bin/sluicegate")
        run("cp", "-a", PARTS / "models", root)
        node.load(
            "with-model", root, "/usr/local/bin/sluicegate", variables=("HF_HUB_CACHE=/models", "HF_HUB_OFFLINE=1")
        )

        # Like vLLM, the simulated engine drops its streams on SIGTERM.
        engines = workload("vllm", image="localhost/sluicegate:1", args=["engine", "--seats", "64"], resources={})
        cluster.apply(cluster.namespace("llm"), *overlay(folder / "engines", "engine-sidecar", engines, images=IMAGES))
        # Pods that were killed with their node would leave their cgroups behind.
        cluster.callback(cluster.kubectl, "-n llm delete deployments --all --cascade=foreground")
        cluster.kubectl("-n llm rollout status deployment/vllm --timeout 180s")
        yield cluster


@pytest.fixture
def app(cluster, tmp_path):
    question = {"name": "QUESTION", "value": json.dumps(QUESTION)}
    # Kubernetes would expand $(…) itself.
    callers = workload("app", image="localhost/busybox:1", args=[CALLERS.replace("$(", "$$(")], env=[question])
    manifests = overlay(tmp_path, "client-sidecar", callers, images=IMAGES)
    cluster.apply("llm", *manifests)
    cluster.kubectl("-n llm rollout status deployment/app --timeout 120s")
    yield manifests
    cluster.kubectl("-n llm delete deployment/app --cascade=foreground --ignore-not-found")


def pods(cluster, label):
    return {pod["metadata"]["name"]: pod["status"] for pod in cluster.get("llm", f"pods -l {label}")["items"]}


def restart(cluster, deployment, label):
    before = pods(cluster, label).keys()
    cluster.kubectl(f"-n llm rollout restart deployment/{deployment}")
    cluster.kubectl(f"-n llm rollout status deployment/{deployment} --timeout 180s")
    eventually(lambda: not before & pods(cluster, label).keys(), 120)


def test_a_rolling_restart_loses_no_stream_and_the_application_is_served_to_its_end(cluster, app):
    [name] = pods(cluster, "app=app")
    with ThreadPoolExecutor(2) as threads:
        logs = [threads.submit(cluster.kubectl, f"-n llm logs -f {name} -c {which}") for which in ("app", "sluicegate")]
        time.sleep(10)
        for _ in range(3):
            restart(cluster, "vllm", "app=vllm")
        cluster.kubectl("-n llm delete deployment/app --cascade=foreground")
    (cluster.folder / "client-sidecar.log").write_text(logs[1].result())
    streams, sidecar = (log.result().splitlines() for log in logs)
    records = [json.loads(line) for line in sidecar if line.startswith("{")]
    backends, repeated = {record["backend"] for record in records}, sum(record["attempts"] > 1 for record in records)
    print(f"\n{len(streams)} streams on {len(backends)} engines; {repeated} took a second attempt")
    assert set(streams) == {"whole", "whole after SIGTERM"} and streams.count("whole after SIGTERM") == 8
    assert len(backends) >= 4 and len(records) == len(streams)
    # Resuming would hide a stream that a rollout had cut.
    assert repeated == 0


def test_an_edit_of_the_config_map_takes_effect_without_a_restart(cluster, app):
    [(name, before)], config_map = pods(cluster, "app=app").items(), only(app, "ConfigMap")
    config_map["data"]["policy.yaml"] += "limits: {concurrent: 1}\n"
    cluster.apply("llm", config_map)
    began = time.monotonic()
    eventually(lambda: 'outcome="too_many_concurrent"' in get(f"http://{before['podIP']}:8781/metrics"), 180)
    print(f"\nthe edit was in force after {time.monotonic() - began:.0f} s")
    assert pods(cluster, "app=app")[name]["initContainerStatuses"] == before["initContainerStatuses"]


@pytest.mark.parametrize(
    ("component", "script"),
    [
        ("client-sidecar", '/busybox wget -qO- --post-data "$QUESTION" http://127.0.0.1:8780/v1/chat/completions'),
        ("engine-sidecar", "/busybox wget -qO- http://127.0.0.1:8081/livez"),
    ],
    ids=["client", "engine"],
)
def test_a_job_reaches_its_sidecar_and_completes(cluster, tmp_path, component, script):
    question = {"name": "QUESTION", "value": json.dumps(QUESTION | {"max_tokens": 5})}
    template = workload("app", image="localhost/busybox:1", args=[script], env=[question])["spec"]["template"]
    template["spec"]["restartPolicy"] = "Never"
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "once"}}
    job["spec"] = {"backoffLimit": 0, "template": template}
    cluster.apply("llm", *overlay(tmp_path, component, job, images=IMAGES))
    try:
        # This is far below the engine sidecar's grace period, which a Job must not have to wait out.
        cluster.kubectl("-n llm wait job/once --for condition=Complete --timeout 60s")
        [status] = pods(cluster, "job-name=once").values()
        assert status["initContainerStatuses"][0]["state"]["terminated"]["exitCode"] == 0
    finally:
        cluster.kubectl("-n llm delete job/once --cascade=foreground")


def test_the_chart_runs_the_image_with_the_model_and_restarts_under_load(cluster):
    values = {"image": {"repository": "localhost/with-model", "tag": "1"}, "resources": {"requests": {"cpu": "50m"}}}
    values["policy"] = {"cache": {"semantic": {"mode": "shadow"}}}
    cluster.helm("install -n llm --wait --timeout 120s sluicegate", values)
    label, done = "sluicegate/position=gateway", threading.Event()
    for status in pods(cluster, label).values():
        assert json.loads(get(f"http://{status['podIP']}:8081/status"))["cache"]["semantic"]["state"] == "ready"

    def caller(number):
        """There is no kube-proxy, so this stands in for it."""
        endings = []
        while not done.is_set():
            [found] = cluster.get("llm", "endpointslices -l kubernetes.io/service-name=sluicegate")["items"]
            ready = [endpoint["addresses"][0] for endpoint in found["endpoints"] if endpoint["conditions"]["ready"]]
            client = openai.OpenAI(base_url=f"http://{ready[number % len(ready)]}:8080/v1", api_key="-", max_retries=0)
            endings.append([chunk.choices[0].finish_reason for chunk in client.chat.completions.create(**QUESTION)][-1])
        return endings

    with ThreadPoolExecutor(4) as threads:
        callers = [threads.submit(caller, number) for number in range(4)]
        try:
            restart(cluster, "sluicegate", label)
        finally:
            done.set()
    endings = [ending for caller in callers for ending in caller.result()]
    print(f"\n{len(endings)} streams through the chart's gateways")
    assert set(endings) == {"length"}
