"""The examples, discovery and ServiceAccount tokens, against a real API server."""

import base64
import json
import time

import openai
import pytest
import yaml
from cluster import DEPLOY, api_server, check, example, kustomize, only
from parts import Engine, Gateway, eventually, run

pytestmark = pytest.mark.kubernetes
QUESTION = {"model": "simulated", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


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
    if "initContainers" in cluster.admit_pod(namespace, deployment):
        check(folder, only(manifests, "ConfigMap"))


def test_the_disaggregated_examples_policy_finds_its_services():
    [values], manifests = example("disaggregated/values.yaml"), kustomize(DEPLOY / "examples/disaggregated")
    policy = yaml.safe_load((DEPLOY.parent / "policies/disaggregated.yaml").read_text())
    assert values["policy"].items() <= policy.items()
    pool = policy["pools"]["llama"]
    services = {manifest["metadata"]["name"] for manifest in manifests if manifest["kind"] == "Service"}
    assert {section["discover"]["kubernetes"]["service"] for section in (pool, pool["prefill"])} == services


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
    cluster.admit_pod(namespace, app)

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
