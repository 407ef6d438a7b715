"""The Helm chart, against a real API server."""

import sys

import pytest
import yaml
from cluster import DEPLOY, api_server, check, only, recipe_with
from parts import run

pytestmark = pytest.mark.kubernetes


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def render(cluster, values):
    return list(filter(None, yaml.safe_load_all(cluster.helm("template sluicegate", values))))


def pod_of(manifests):
    return only(manifests, "Deployment")["spec"]["template"]["spec"]


def notes(cluster, values):
    return cluster.helm("install sluicegate --dry-run=client", values).split("NOTES:")[1]


def namespaces_open_to(cluster, namespace):
    account = f"--as system:serviceaccount:{namespace}:sluicegate"
    rights = {place: cluster.kubectl(f"-n {place} auth can-i --list {account}") for place in (namespace, "default")}
    return [place for place, listed in rights.items() if "endpointslices" in listed]


def test_the_charts_schema_is_up_to_date():
    assert run(sys.executable, DEPLOY / "chart/update_schema.py", "--check") == ""


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("policy: {pool: {}}", "'pool' not allowed"),
        ("policy: {pools: {p: {backend: a}}}", "/policy/pools/p': additional properties 'backend'"),
        ("policy: {pools: {p: {routing: random}}}", "must be one of 'prefix_affinity'"),
        ("policy: {tenants: {a: {api_keys: [{key: k, expiry: x}]}}}", "'expiry' not allowed"),
        ("policy: {store: {prefix: a}}", "missing property 'url'"),
        ("policy: {server: {drain_timeout: 30}}", "drain_timeout': got number"),
        ("policy: {server: {drain_timeout: 5 fortnights}}", "is not a duration"),
        ("{existingConfigMap: mine, policy: {slo: {ttft: 1s}}}", "either policy or existingConfigMap"),
        ("image: {digest: abc}", "/image/digest"),
        ("{autoscaling: {enabled: true}, persistence: {enabled: true}, replicas: 1}", "cannot have autoscaling"),
        ("{autoscaling: {enabled: true}, policy: {batches: {}, server: {data_dir: /d}}}", "cannot have autoscaling"),
        ("autoscaling: {enabled: true, minReplicas: 9}", "above autoscaling.maxReplicas"),
        ("autoscaling: {enabled: true, targetCPUUtilizationPercentage: 0}", "autoscaling needs"),
        ("{autoscaling: {enabled: true}, resources: {requests: {cpu: null}}}", "requests.cpu, which is not set"),
        ("httpRoute: {enabled: true}", "must name a Gateway"),
    ],
)
def test_a_mistake_is_named_when_the_chart_is_rendered(cluster, values, cause):
    with pytest.raises(ChildProcessError, match=cause):
        render(cluster, yaml.safe_load(values))


@pytest.mark.parametrize(
    "policy",
    [
        "{}",
        "{pools: null, include: teams/*.yaml, tenants: {}, x-shared: {anything: 1}}",
        "server: {keep_alive: off, workers: '${N}', admin_token: '${TOKEN:-}', max_body: 8000000}",
        "pools: {p: {backends: a, sessions: off, ranks: off, routing: '${R}', trust_callers: 'yes', queue: null}}",
        "pools: {p: {backends: a, routing: Round Robin, engine: v-LLM, api_key: 1234, retry: {resume: 0}}}",
        "{aliases: {old: 4}, jwt: {issuer: 'https://id.example', audience: 42}, tenants: {a: {subjects: 7}}}",
        "routes: {model: a, to: b, when: {tools: '${TOOLS}', headers: {x-canary: true}}}",
        "{limits: {reserve: '', requests: '${RATE:-}'}, telemetry: {otlp_endpoint: ''}}",
    ],
)
def test_the_chart_accepts_the_spellings_that_the_gateway_does(cluster, folder, policy):
    check(folder, only(render(cluster, {"policy": yaml.safe_load(policy)}), "ConfigMap"), "--no-env")


@pytest.mark.parametrize("file", sorted(DEPLOY.parent.glob("policies/*.yaml")), ids=lambda file: file.name)
def test_the_chart_accepts_the_shipped_policies(cluster, file):
    policy = yaml.safe_load(file.read_text())
    rendered = yaml.safe_load(only(render(cluster, {"policy": policy}), "ConfigMap")["data"]["policy.yaml"])
    assert rendered.keys() == policy.keys()


@pytest.mark.parametrize(
    ("timeout", "seconds"),
    [
        ("0s", 30),
        ("1m30s", 120),
        ("08M", 510),
        ("2 Minutes 1 sec", 151),
        ("1.5h", 5430),
        ("1 0 mins 1500ms", 632),
        ("2secs 1millis 1µs 1nanos", 33),
        ("1 month 1wk 1day 1hr", 3_324_846),
        ("0.5y", 15_778_830),
        ("${DRAIN}", 330),
        ("${DRAIN:-10s}", 330),
        ("${DRAIN:-20}m", 1230),
    ],
)
def test_the_grace_period_follows_the_drain_timeout(cluster, folder, timeout, seconds):
    manifests = render(cluster, {"policy": {"server": {"drain_timeout": timeout}}})
    check(folder, only(manifests, "ConfigMap"), "--no-env")
    assert pod_of(manifests)["terminationGracePeriodSeconds"] == seconds


@pytest.mark.parametrize("seconds", [0, 60, 2_000_000])
def test_a_grace_period_that_is_given_stands(cluster, seconds):
    values = {"terminationGracePeriodSeconds": seconds, "policy": {"server": {"drain_timeout": "10m"}}}
    assert pod_of(render(cluster, values))["terminationGracePeriodSeconds"] == seconds
    assert ("may cut streams" in notes(cluster, values)) == (seconds <= 600)


def test_the_notes_say_what_the_chart_cannot_know_or_guard(cluster):
    assert "above 300 s" in notes(cluster, {"policy": {"server": {"drain_timeout": "${DRAIN}"}}})
    assert "no tenants" in notes(cluster, {"ingress": {"enabled": True}})
    assert "no tenants" not in notes(cluster, {"ingress": {"enabled": True}, "policy": {"tenants": {}}})


def test_values_reused_from_an_older_release_render_the_same(cluster):
    """`helm upgrade --reuse-values` leaves out the defaults of newer keys, as null does."""
    newer = ["autoscaling", "ingress", "httpRoute", "serviceMonitor", "existingConfigMap", "topologySpreadConstraints"]
    older = dict.fromkeys(newer) | {"rbac": {"namespaces": None}, "terminationGracePeriodSeconds": 330}
    assert render(cluster, older) == render(cluster, {})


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
    cluster.admit_pod(name, cluster.get(name, "deployment/sluicegate"))
    check(folder, cluster.get(name, "configmap/sluicegate"))
    assert namespaces_open_to(cluster, name) == allowed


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
    pod, claim = cluster.admit_pod(namespace, deployment), cluster.get(namespace, "pvc/jobs-sluicegate")
    assert deployment["spec"]["strategy"] == {"type": "Recreate"}
    assert {"name": "data", "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}} in pod["volumes"]
    check(folder, cluster.get(namespace, "configmap/jobs-sluicegate"))


@pytest.mark.parametrize(("name", "namespaces"), [("own-map", []), ("far-map", ["default"])])
def test_an_existing_config_map_is_mounted_and_can_discover(cluster, name, namespaces):
    values = {"existingConfigMap": "mine", "rbac": {"namespaces": namespaces}}
    cluster.helm(f"install -n {cluster.namespace(name)} sluicegate", values)
    pod = cluster.admit_pod(name, cluster.get(name, "deployment/sluicegate"))
    assert pod["volumes"][0]["configMap"]["name"] == "mine" and cluster.get(name, "configmaps")["items"] == []
    assert pod["automountServiceAccountToken"] and pod["terminationGracePeriodSeconds"] == 330
    assert namespaces_open_to(cluster, name) == (namespaces or [name])


def test_a_pod_gets_its_digest_priority_and_spread(cluster):
    cluster.kubectl("create priorityclass serving --value 1000")
    digest, others = "sha256:" + "ab" * 32, {"matchLabels": {"app": "other"}}
    spread = {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
    values = {"image": {"tag": "1", "digest": digest}, "priorityClassName": "serving"}
    values["topologySpreadConstraints"] = [
        spread | {"topologyKey": "topology.kubernetes.io/zone"},
        spread | {"topologyKey": "kubernetes.io/hostname", "labelSelector": others},
    ]
    cluster.helm(f"install -n {cluster.namespace('placed')} sluicegate", values)
    deployment = cluster.get("placed", "deployment/sluicegate")
    pod = cluster.admit_pod("placed", deployment)
    assert (pod["containers"][0]["image"], pod["priority"]) == (f"sluicegate@{digest}", 1000)
    selectors = [constraint["labelSelector"] for constraint in pod["topologySpreadConstraints"]]
    assert selectors == [deployment["spec"]["selector"], others]


def test_an_upgrade_leaves_the_replicas_to_the_autoscaler(cluster):
    namespace, values = cluster.namespace("scaled"), yaml.safe_load(recipe_with("autoscaling:"))
    cluster.helm(f"install -n {namespace} sluicegate", values)
    scaler = cluster.get(namespace, "hpa/sluicegate")["spec"]
    cpu, demand = scaler["metrics"]
    assert (scaler["minReplicas"], scaler["maxReplicas"], cpu["resource"]["name"]) == (2, 10, "cpu")
    assert (demand["pods"]["metric"]["name"], demand["pods"]["target"]["averageValue"]) == ("sluicegate_demand", "1k")
    target = "{kind}/{name}".format(**scaler["scaleTargetRef"])
    cluster.kubectl(f"-n {namespace} scale {target} --replicas 5")
    cluster.helm(f"upgrade -n {namespace} sluicegate", values | {"podLabels": {"a": "b"}})
    assert cluster.get(namespace, target)["spec"]["replicas"] == 5


def test_routes_reach_only_the_callers_port_and_the_monitor_only_the_admin_port(cluster):
    values = yaml.safe_load(recipe_with("ingress:")) | yaml.safe_load(recipe_with("httpRoute:"))
    # The admin port's number must not confuse them.
    values |= {"service": {"type": "LoadBalancer", "port": 8081}}
    values |= {"serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}}}
    manifests, namespace = render(cluster, values), "default"
    # The definitions of these two are not installed.
    route, monitor = only(manifests, "HTTPRoute"), only(manifests, "ServiceMonitor")
    cluster.apply(namespace, *(manifest for manifest in manifests if manifest not in (route, monitor)))
    container_ports = {port["name"]: port["containerPort"] for port in pod_of(manifests)["containers"][0]["ports"]}

    def reached(service, key, value):
        [port] = cluster.get(namespace, f"service/{service}")["spec"]["ports"]
        assert port[key] == value
        return container_ports[port["targetPort"]]

    ingress = cluster.get(namespace, "ingress/sluicegate")["spec"]
    [rule] = ingress["rules"]
    [backend] = [path["backend"]["service"] for path in rule["http"]["paths"]]
    assert [rule["host"]] == ingress["tls"][0]["hosts"]
    assert reached(backend["name"], "name", backend["port"]["name"]) == 8080

    [rule] = route["spec"]["rules"]
    [backend] = rule["backendRefs"]
    assert reached(backend["name"], "port", backend["port"]) == 8080 and rule["timeouts"] == {"request": "0s"}

    labels = ",".join(map("=".join, monitor["spec"]["selector"]["matchLabels"].items()))
    [service], [endpoint] = cluster.get(namespace, f"services -l {labels}")["items"], monitor["spec"]["endpoints"]
    assert reached(service["metadata"]["name"], "name", endpoint["port"]) == 8081
    assert service["spec"]["clusterIP"] == "None" and monitor["metadata"]["labels"]["release"] == "prometheus"


def test_the_ingress_lets_streams_through_and_follows_the_listeners_tls(cluster):
    prefix = "nginx.ingress.kubernetes.io/"
    own = {prefix + "proxy-read-timeout": 7200, prefix + "proxy-body-size": None}
    policy = {"server": {"tls": {"cert": "tls.crt", "key": "tls.key"}}}
    values = {"ingress": {"enabled": True, "annotations": own}, "policy": policy}
    cluster.helm(f"install -n {cluster.namespace('edge')} sluicegate", values)
    annotations = cluster.get("edge", "ingress/sluicegate")["metadata"]["annotations"]
    assert {key.removeprefix(prefix): value for key, value in annotations.items() if key.startswith(prefix)} == {
        "backend-protocol": "HTTPS",
        "proxy-buffering": "off",
        "proxy-request-buffering": "off",
        "proxy-next-upstream": "off",
        "proxy-read-timeout": "7200",
        "proxy-send-timeout": "3600",
    }
