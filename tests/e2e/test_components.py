"""The kustomize components, against a real API server."""

import copy

import pytest
import yaml
from cluster import api_server, example, kustomize, only, overlay, recipe_with

pytestmark = pytest.mark.kubernetes
# Each kind of workload, and where it has its Pod template.
KINDS = {
    "Deployment": "spec.template",
    "StatefulSet": "spec.template",
    "Job": "spec.template",
    "CronJob": "spec.jobTemplate.spec.template",
    "LeaderWorkerSet": "spec.leaderWorkerTemplate.leaderTemplate",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def pod_template(**spec):
    """One with an init container and a volume of its own, which a sidecar must not displace."""
    template = example("app/deployment.yaml")[0]["spec"]["template"]
    setup = copy.deepcopy(template["spec"]["containers"][0]) | {"name": "setup"}
    template["spec"] |= {"initContainers": [setup], "volumes": [{"name": "scratch", "emptyDir": {}}]} | spec
    return template


def workload(kind, name="it", **spec):
    template = pod_template(**spec)
    if kind in ("Job", "CronJob"):
        template["spec"]["restartPolicy"] = "Never"
    if kind == "Job":
        api, body = "batch/v1", {"template": template}
    elif kind == "CronJob":
        api, body = "batch/v1", {"schedule": "@daily", "jobTemplate": {"spec": {"template": template}}}
    elif kind == "LeaderWorkerSet":
        group = {"size": 2, "leaderTemplate": template, "workerTemplate": pod_template(hostname="worker")}
        api, body = "leaderworkerset.x-k8s.io/v1", {"leaderWorkerTemplate": group}
    else:
        api, body = "apps/v1", {"selector": {"matchLabels": {"app": "app"}}, "template": template}
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name}, "spec": body}


def template_of(manifest):
    for key in KINDS[manifest["kind"]].split("."):
        manifest = manifest[key]
    return manifest


def names(items):
    return [item["name"] for item in items]


@pytest.mark.parametrize("position", ["engine", "client"])
def test_every_kind_gets_the_same_sidecar_and_keeps_what_it_had(cluster, tmp_path, position):
    secret = {"name": f"sluicegate-{position}", "literals": ["ENGINE_KEY=key"]}
    more = {"namePrefix": "a-", "secretGenerator": [secret], "images": [{"name": "sluicegate", "newTag": "1"}]}
    manifests = overlay(tmp_path, f"{position}-sidecar", *map(workload, KINDS), **more)
    namespace = cluster.namespace(position)
    # The definition of a LeaderWorkerSet is not installed.
    cluster.apply(namespace, *(manifest for manifest in manifests if manifest["kind"] != "LeaderWorkerSet"))
    expected = template_of(only(manifests, "Deployment"))
    for kind in KINDS:
        patched = only(manifests, kind)
        assert patched["metadata"] == {"name": "a-it"} and patched["spec"].keys() == workload(kind)["spec"].keys()
        pod = cluster.admit(namespace, template_of(patched), kind.lower())
        assert names(pod["initContainers"]) == ["sluicegate", "setup"] and "scratch" in names(pod["volumes"])
        template_of(patched)["spec"].pop("restartPolicy", None)
        assert template_of(patched) == expected, kind


@pytest.mark.parametrize("component", ["engine-sidecar", "client-sidecar"])
def test_what_opts_out_or_is_another_apis_job_is_left_alone(tmp_path, component):
    spared = [workload(kind) for kind in KINDS]
    for manifest in spared:
        manifest["metadata"]["labels"] = {"sluicegate/inject": "false"}
    spared.append({"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "metadata": {"name": "v"}, "spec": {}})
    manifests = overlay(tmp_path, component, *spared)
    assert [manifest for manifest in spared if manifest not in manifests] == []


@pytest.mark.parametrize(
    ("component", "expected"),
    [("engine-sidecar", [330, 330, 330, 330, 331, 3600]), ("client-sidecar", [None, 0, 45, 330, 331, 3600])],
)
def test_a_grace_period_is_never_lowered(tmp_path, component, expected):
    given = [{}] + [{"terminationGracePeriodSeconds": seconds} for seconds in (0, 45, 330, 331, 3600)]
    own = [workload(kind, f"it-{number}", **spec) for kind in KINDS for number, spec in enumerate(given)]
    manifests = overlay(tmp_path, component, *own)
    for kind in KINDS:
        pods = [template_of(manifest)["spec"] for manifest in manifests if manifest["kind"] == kind]
        assert [pod.get("terminationGracePeriodSeconds") for pod in pods] == expected, kind


def group_with(component, folder, leader):
    """A LeaderWorkerSet's templates, before and after the component."""
    own = workload("LeaderWorkerSet")
    if not leader:
        del own["spec"]["leaderWorkerTemplate"]["leaderTemplate"]
    patched = only(overlay(folder, component, own), "LeaderWorkerSet")
    return own["spec"]["leaderWorkerTemplate"], patched["spec"]["leaderWorkerTemplate"]


@pytest.mark.parametrize("leader", [True, False])
def test_only_an_engines_leader_gets_a_sidecar(tmp_path, leader):
    before, after = group_with("engine-sidecar", tmp_path, leader)
    assert after["workerTemplate"] == before["workerTemplate"]
    pod = after["leaderTemplate"]["spec"]
    assert names(pod["initContainers"]) == ["sluicegate", "setup"]
    assert pod["containers"][0]["lifecycle"]["preStop"]["httpGet"]["path"] == "/drained"
    assert pod.get("hostname") == (None if leader else "worker")


@pytest.mark.parametrize("leader", [True, False])
def test_every_pod_of_an_applications_group_gets_a_sidecar(tmp_path, leader):
    before, after = group_with("client-sidecar", tmp_path, leader)
    assert after.keys() == before.keys() and after["workerTemplate"]["spec"]["hostname"] == "worker"
    for template in after.keys() - {"size"}:
        assert names(after[template]["spec"]["initContainers"]) == ["sluicegate", "setup"]


def test_the_engines_component_fits_a_stateful_set_and_spares_what_opts_out(cluster, tmp_path):
    [engine], (jaeger, _) = example("vllm/deployment.yaml"), example("jaeger.yaml")
    engine["kind"], started = "StatefulSet", {"exec": {"command": ["true"]}}
    engine["spec"]["template"]["spec"]["containers"][0]["lifecycle"] = {"postStart": started, "preStop": started}
    manifests = overlay(tmp_path, "engine-sidecar", engine, jaeger)
    assert only(manifests, "Deployment")["spec"] == jaeger["spec"]
    cluster.apply(cluster.namespace("stateful"), *manifests)
    pod = cluster.admit_pod("stateful", only(manifests, "StatefulSet"))
    hooks = pod["containers"][0]["lifecycle"]
    assert hooks["postStart"] == started and hooks["preStop"]["httpGet"]["path"] == "/drained"
    assert pod["volumes"][0]["configMap"]["name"] == "sluicegate-engine"


def test_the_manuals_recipe_replaces_the_policy(tmp_path):
    overlay(tmp_path / "base", "engine-sidecar", *example("vllm/deployment.yaml"))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/kustomization.yaml").write_text(recipe_with("configMapGenerator"))
    (tmp_path / "mine/policy.yaml").write_text("mine")
    config_map = only(kustomize(tmp_path / "mine"), "ConfigMap")
    assert (config_map["metadata"]["name"], config_map["data"]) == ("sluicegate-engine", {"policy.yaml": "mine"})


@pytest.mark.parametrize("kind", ["Deployment", "CronJob", "LeaderWorkerSet"])
def test_the_manuals_recipe_keeps_a_second_model_apart(tmp_path, kind):
    recipe = yaml.safe_load(recipe_with("nameSuffix:"))
    fleets = [overlay(tmp_path, "engine-sidecar", workload(kind), **more) for more in ({}, recipe)]
    selectors = [only(fleet, "Service")["spec"]["selector"].items() for fleet in fleets]
    pods = [template_of(only(fleet, kind)) for fleet in fleets]
    selected = [[selector <= pod["metadata"]["labels"].items() for pod in pods] for selector in selectors]
    assert selected == [[True, False], [False, True]]
    assert pods[1]["spec"]["volumes"][0]["configMap"]["name"] == only(fleets[1], "ConfigMap")["metadata"]["name"]


@pytest.mark.parametrize("own", [None, "mine"])
def test_an_application_keeps_its_own_account_or_else_gets_no_token(cluster, tmp_path, own):
    [app], namespace = example("app/deployment.yaml"), cluster.namespace(f"account-{own}".lower())
    if own:
        cluster.kubectl(f"-n {namespace} create serviceaccount {own}")
        app["spec"]["template"]["spec"]["serviceAccountName"] = own
    manifests = overlay(tmp_path, "client-sidecar", app, namePrefix="shop-")
    cluster.apply(namespace, *manifests)
    pod = cluster.admit_pod(namespace, only(manifests, "Deployment"))
    assert pod["serviceAccountName"] == (own or "shop-sluicegate-client")
    assert ("volumeMounts" in pod["containers"][0]) == bool(own)
