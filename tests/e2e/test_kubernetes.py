"""The manifests and discovery, against a real API server."""

import base64
import json
import time

import openai
import pytest
import yaml
from cluster import DEPLOY, Cluster, kustomize, only, overlay
from parts import SLUICEGATE, Engine, Gateway, eventually, run

pytestmark = pytest.mark.kubernetes
QUESTION = {"model": "simulated", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def cluster(folder):
    with Cluster(folder) as cluster:
        cluster.start_etcd()
        cluster.start_api()
        yield cluster


def example(name):
    return list(yaml.safe_load_all((DEPLOY / "examples" / name).read_text()))


def admit_pod(cluster, namespace, workload):
    """Returns the Pod that a controller would make of it."""
    template = cluster.get(namespace, f"{workload['kind']}/{workload['metadata']['name']}")["spec"]["template"]
    account = template["spec"].get("serviceAccountName", "default")
    if account == "default":
        cluster.kubectl(f"-n {namespace} create serviceaccount default")
    cluster.apply(namespace, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "it"}, "spec": template["spec"]})
    return cluster.get(namespace, "pod/it")["spec"]


def check(folder, config_map):
    (folder / "shipped.yaml").write_text(config_map["data"]["policy.yaml"])
    assert ": ok" in run(SLUICEGATE, "check", folder / "shipped.yaml")


def test_the_restricted_level_is_in_force(cluster):
    [deployment] = example("app/deployment.yaml")
    del deployment["spec"]["template"]["spec"]["securityContext"]
    with pytest.raises(ChildProcessError, match="restricted"):
        cluster.apply(cluster.namespace("lax"), deployment)


@pytest.mark.parametrize("name", sorted(path.name for path in (DEPLOY / "examples").iterdir()))
def test_every_example_is_accepted(cluster, folder, name):
    manifests = example(name) if name.endswith(".yaml") else kustomize(DEPLOY / "examples" / name)
    if name in ("keda.yaml", "podmonitor.yaml"):
        # Their definitions are not installed.
        assert all(manifest.keys() == {"apiVersion", "kind", "metadata", "spec"} for manifest in manifests)
        return
    namespace = cluster.namespace(name.removesuffix(".yaml"))
    cluster.apply(namespace, *manifests)
    deployment = next(manifest for manifest in manifests if manifest["kind"] == "Deployment")
    if "initContainers" in admit_pod(cluster, namespace, deployment):
        check(folder, only(manifests, "ConfigMap"))


def test_the_engines_component_fits_a_stateful_set_and_spares_what_opts_out(cluster, tmp_path):
    [engine], (jaeger, _) = example("vllm/deployment.yaml"), example("jaeger.yaml")
    engine["kind"], started = "StatefulSet", {"exec": {"command": ["true"]}}
    engine["spec"]["template"]["spec"]["containers"][0]["lifecycle"] = {"postStart": started, "preStop": started}
    manifests = overlay(tmp_path, "engine-sidecar", engine, jaeger)
    assert only(manifests, "Deployment")["spec"] == jaeger["spec"]
    cluster.apply(cluster.namespace("stateful"), *manifests)
    pod = admit_pod(cluster, "stateful", only(manifests, "StatefulSet"))
    hooks = pod["containers"][0]["lifecycle"]
    assert hooks["postStart"] == started and hooks["preStop"]["httpGet"]["path"] == "/drained"
    assert pod["volumes"][0]["configMap"]["name"] == "sluicegate-engine"


def test_the_disaggregated_examples_policy_finds_its_services():
    [values], manifests = example("disaggregated/values.yaml"), kustomize(DEPLOY / "examples/disaggregated")
    policy = yaml.safe_load((DEPLOY.parent / "policies/disaggregated.yaml").read_text())
    assert values["policy"].items() <= policy.items()
    pool = policy["pools"]["llama"]
    services = {manifest["metadata"]["name"] for manifest in manifests if manifest["kind"] == "Service"}
    assert {section["discover"]["kubernetes"]["service"] for section in (pool, pool["prefill"])} == services


def recipe_with(word):
    manual = (DEPLOY.parent / "docs/reference/kubernetes.md").read_text()
    return next(block for block in manual.split("```") if word in block).removeprefix("yaml")


def test_the_manuals_recipe_replaces_the_policy(tmp_path):
    overlay(tmp_path / "base", "engine-sidecar", *example("vllm/deployment.yaml"))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/kustomization.yaml").write_text(recipe_with("configMapGenerator"))
    (tmp_path / "mine/policy.yaml").write_text("mine")
    config_map = only(kustomize(tmp_path / "mine"), "ConfigMap")
    assert (config_map["metadata"]["name"], config_map["data"]) == ("sluicegate-engine", {"policy.yaml": "mine"})


def test_the_manuals_recipe_keeps_a_second_model_apart(tmp_path):
    recipe = yaml.safe_load(recipe_with("nameSuffix:"))
    fleets = [overlay(tmp_path, "engine-sidecar", *example("vllm/deployment.yaml"), **more) for more in ({}, recipe)]
    selectors = [only(fleet, "Service")["spec"]["selector"].items() for fleet in fleets]
    pods = [only(fleet, "Deployment")["spec"]["template"] for fleet in fleets]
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
    pod = admit_pod(cluster, namespace, only(manifests, "Deployment"))
    assert pod["serviceAccountName"] == (own or "shop-sluicegate-client")
    assert ("volumeMounts" in pod["containers"][0]) == bool(own)


@pytest.mark.parametrize(
    ("name", "pools", "allowed"),
    [
        ("plain", {}, ["plain"]),
        ("listed", {"a": {"backends": "gpu-1:8000", "queue": {"max_bytes": 100_000_000}}}, []),
        ("across", {"a": {"discover": {"kubernetes": {"service": "a", "namespace": "default"}}}}, ["default"]),
        (
            "split",
            {"a": {"backends": "gpu-1:8000", "prefill": {"discover": {"kubernetes": {"service": "a"}}}}},
            ["split"],
        ),
    ],
)
def test_the_chart_installs_with_no_more_rights_than_its_policy_needs(cluster, folder, name, pools, allowed):
    values = {"policy": {"pools": pools}, "secretName": "keys", "podLabels": {"a": "b"}} if pools else {}
    cluster.helm("lint --strict", values)
    cluster.helm(f"install -n {cluster.namespace(name)} sluicegate", values)
    admit_pod(cluster, name, cluster.get(name, "deployment/sluicegate"))
    check(folder, cluster.get(name, "configmap/sluicegate"))
    account = f"--as system:serviceaccount:{name}:sluicegate"
    rights = {place: cluster.kubectl(f"-n {place} auth can-i --list {account}") for place in (name, "default")}
    assert [place for place, listed in rights.items() if "endpointslices" in listed] == allowed


def endpoint_slice(name, *endpoints):
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": "engines"}},
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": 8000}],
        "endpoints": [{"addresses": [f"192.0.2.{host}"], "conditions": conditions} for host, conditions in endpoints],
    }


def client_sidecar(cluster, folder, namespace):
    """A gateway with the component's own policy and rights."""
    manifests = kustomize(DEPLOY / "examples/app")
    cluster.apply(cluster.namespace(namespace), *manifests)
    policy = yaml.safe_load(only(manifests, "ConfigMap")["data"]["policy.yaml"])
    policy["pools"]["fleet"] |= {"routing": "round_robin", "warmup": {"ramp": "0s"}}
    return lambda: Gateway(folder, policy, cluster.account(namespace, "sluicegate-client"))


def problem(gateway):
    return gateway.status()["pools"]["fleet"]["discovery"]["problem"]


def test_discovery_follows_endpoints_across_a_restart_of_the_api_server(cluster, folder):
    def comes_to_use(*hosts):
        def served():
            answers = [client.chat.completions.with_raw_response.create(**QUESTION) for _ in range(6)]
            return {answer.headers["x-sluicegate-backend"] for answer in answers}

        def known():
            pool = gateway.status()["pools"]["fleet"]
            up = {backend["url"] for backend in pool["backends"] if backend["health"] == "up"}
            return pool["discovery"]["found"] == len(hosts) and wanted <= up

        wanted = {f"http://192.0.2.{host}:8000" for host in hosts}
        eventually(known)
        assert served() == wanted

    sidecar = client_sidecar(cluster, folder, "follow")
    with (
        Engine(folder, address="192.0.2.11:8000"),
        Engine(folder, address="192.0.2.12:8000"),
        Engine(folder, address="192.0.2.13:8000"),
        sidecar() as gateway,
    ):
        client = gateway.ready().openai()
        cluster.apply("follow", endpoint_slice("a", (11, {}), (13, {"ready": False, "serving": False})))
        comes_to_use(11)
        stream = client.chat.completions.with_raw_response.create(**QUESTION | {"max_tokens": 400, "stream": True})
        cluster.apply("follow", endpoint_slice("b", (12, {"ready": True})))
        comes_to_use(11, 12)

        cluster.apply("follow", endpoint_slice("a", (11, {"ready": False, "serving": True, "terminating": True})))
        comes_to_use(12)
        assert [chunk.choices[0].finish_reason for chunk in stream.parse()][-1] == "length"
        assert '"attempts":2' not in gateway.log.read_text()

        cluster.api.kill()
        assert "cannot reach the API server" in eventually(lambda: problem(gateway))
        time.sleep(3)
        comes_to_use(12)
        cluster.start_api()
        cluster.apply("follow", endpoint_slice("a", (13, {})))
        comes_to_use(12, 13)
        cluster.kubectl("-n follow delete endpointslice b")
        comes_to_use(13)
        assert problem(gateway) is None


@pytest.mark.parametrize(("lacking", "left"), [("list", "watch"), ("watch", "list")])
def test_a_missing_permission_is_named_and_heeded_once_it_is_given(cluster, folder, lacking, left):
    namespace = f"no-{lacking}"
    sidecar, role = client_sidecar(cluster, folder, namespace), only(kustomize(DEPLOY / "examples/app"), "Role")
    cluster.apply(namespace, role | {"rules": [role["rules"][0] | {"verbs": [left]}]}, endpoint_slice("a", (11, {})))
    with sidecar() as gateway:
        message = f"lacks the permission to {lacking} `endpointslices` in namespace `{namespace}`"
        assert message in problem(gateway.ready()) and message in gateway.log.read_text()
        cluster.apply(namespace, role)
        eventually(lambda: gateway.status()["pools"]["fleet"]["discovery"] == {"found": 1, "problem": None})


def unpadded(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def signed(folder, key, header, claims):
    content = ".".join(unpadded(json.dumps(part).encode()) for part in (header, claims))
    run("openssl", "dgst", "-sha256", "-sign", key, "-out", folder / "signature", stdin=content)
    return f"{content}.{unpadded((folder / 'signature').read_bytes())}"


def test_a_service_accounts_token_names_its_tenant(cluster, tmp_path):
    policy = {
        "jwt": {"issuer": "kubernetes", "audience": "sluicegate"},
        "tenants": {"search": {"subjects": "system:serviceaccount:search:*"}},
    }
    namespace, [app] = cluster.namespace("search"), example("app/deployment.yaml")
    cluster.helm(f"install gateway -n {namespace}", {"policy": policy | {"pools": {"p": {"backends": "engine:8000"}}}})
    assert cluster.get(namespace, "deployment/gateway-sluicegate")["spec"]["template"]["spec"][
        "automountServiceAccountToken"
    ]
    cluster.apply(namespace, app)
    admit_pod(cluster, namespace, app)

    def projected(audience):
        """As the kubelet asks for a Pod's projected volume."""
        bound = "--bound-object-kind Pod --bound-object-name it"
        return cluster.kubectl(f"-n {namespace} create token default --audience {audience} {bound}").strip()

    token = projected("sluicegate")
    header, claims = (json.loads(base64.urlsafe_b64decode(part + "==")) for part in token.split(".")[:2])
    run("openssl", "genrsa", "-out", tmp_path / "other.key", "2048")
    refused = [
        (signed(tmp_path, cluster.signing, header, claims | {"exp": int(time.time()) - 1}), "has expired"),
        (projected("elsewhere"), "another audience"),
        (".".join([unpadded(b'{"alg":"none"}'), token.split(".")[1], ""]), "not signed"),
        (signed(tmp_path, tmp_path / "other.key", header, claims), "not signed with any"),
    ]
    with Engine(tmp_path) as engine:
        policy["pools"] = {"p": {"backends": engine.url}}
        with Gateway(tmp_path, policy, cluster.account(namespace, "gateway-sluicegate")).ready() as gateway:
            for accepted in (token, signed(tmp_path, cluster.signing, header, claims)):
                assert gateway.openai(api_key=accepted).chat.completions.create(**QUESTION).choices
            assert eventually(gateway.records)[0]["subject"] == "system:serviceaccount:search:default"
            for wrong, cause in refused:
                with pytest.raises(openai.AuthenticationError, match=cause):
                    gateway.openai(api_key=wrong).chat.completions.create(**QUESTION)


def test_the_chart_gives_one_gateway_a_volume_for_batches(cluster, folder):
    namespace, values = cluster.namespace("jobs"), yaml.safe_load(recipe_with("persistence:"))
    for wrong, cause in [
        ({"replicas": 2}, "set replicas to 1"),
        ({"persistence": {"enabled": False}}, "need persistence"),
    ]:
        with pytest.raises(ChildProcessError, match=cause):
            cluster.helm(f"install jobs -n {namespace}", values | wrong)
    cluster.helm(f"install jobs -n {namespace}", values)
    deployment = cluster.get(namespace, "deployment/jobs-sluicegate")
    pod, claim = admit_pod(cluster, namespace, deployment), cluster.get(namespace, "pvc/jobs-sluicegate")
    assert deployment["spec"]["strategy"] == {"type": "Recreate"}
    assert {"name": "data", "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}} in pod["volumes"]
    check(folder, cluster.get(namespace, "configmap/jobs-sluicegate"))
