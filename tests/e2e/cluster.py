"""A real Kubernetes control plane. It takes fixed ports, in the namespace that `isolated` makes."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml
from parts import PARTS, SLUICEGATE, Authority, Program, eventually, run

BIN = PARTS / "k8s/bin"
DEPLOY = Path(__file__).parents[2] / "deploy"
Manifest = dict[str, Any]


class Cluster(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        assert os.environ.get("SLUICEGATE_ISOLATED"), "run these tests through tests/e2e/run or tests/e2e/pods"
        self.folder, self.authority = folder, Authority(folder, "cluster")
        self.serving = self.authority.issue("api", "IP:127.0.0.1", "IP:203.0.113.1")
        self.admin = self.authority.issue("admin", group="system:masters")
        self.signing = folder / "accounts.key"
        run("openssl", "genrsa", "-out", self.signing, "2048")
        self.config = self.kubeconfig("admin", {"client-certificate": self.admin[0], "client-key": self.admin[1]})

    def start(self, program: str, flags: str) -> Program:
        return self.enter_context(Program(self.folder / f"{program}.log", BIN / program, *flags.split()))

    def start_etcd(self) -> None:
        self.start("etcd", f"--data-dir {self.folder}/etcd")

    def start_api(self) -> None:
        (cert, key), (admin_cert, admin_key) = self.serving, self.admin
        self.api = self.start(
            "kube-apiserver",
            f"""--etcd-servers http://127.0.0.1:2379 --secure-port 443 --advertise-address 192.0.2.1
            --endpoint-reconciler-type none --service-cluster-ip-range 203.0.113.0/24 --authorization-mode RBAC
            --tls-cert-file {cert} --tls-private-key-file {key} --client-ca-file {self.authority.cert}
            --service-account-issuer https://kubernetes.default.svc
            --service-account-key-file {self.signing} --service-account-signing-key-file {self.signing}
            --kubelet-client-certificate {admin_cert} --kubelet-client-key {admin_key}
            --kubelet-preferred-address-types InternalIP""",
        )
        eventually(lambda: self.kubectl("get --raw /readyz"), 120)

    def start_controllers(self) -> None:
        common = f"--kubeconfig {self.config} --secure-port 0 --leader-elect=false"
        signing = f"--root-ca-file {self.authority.cert} --service-account-private-key-file {self.signing}"
        self.start("kube-controller-manager", f"{common} {signing} --flex-volume-plugin-dir {self.folder}/flex")
        self.start("kube-scheduler", common)

    def kubeconfig(self, name: str, user: dict[str, str], namespace: str = "default") -> Path:
        cluster = {"server": "https://127.0.0.1", "certificate-authority": self.authority.cert}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it", "namespace": namespace}}],
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": user}],
        }
        file = self.folder / f"{name}.kubeconfig"
        file.write_text(json.dumps(config))
        return file

    def account(self, namespace: str, name: str) -> dict[str, str]:
        """The variables with which a gateway acts as this service account."""
        token = self.kubectl(f"-n {namespace} create token {name}").strip()
        return {"KUBECONFIG": str(self.kubeconfig(f"{namespace}-{name}", {"token": token}, namespace))}

    def kubectl(self, words: str, *more: str, stdin: str = "") -> str:
        flags = ["--kubeconfig", self.config, "--cache-dir", self.folder / "cache"]
        return run(BIN / "kubectl", *flags, *words.split(), *more, stdin=stdin)

    def helm(self, words: str, values: Manifest) -> str:
        variables = {"KUBECONFIG": str(self.config), "HELM_CACHE_HOME": str(self.folder / "cache")}
        variables["KUBECACHEDIR"] = variables["HELM_CACHE_HOME"]
        return run(
            BIN / "helm", *words.split(), DEPLOY / "chart", "-f", "-", stdin=json.dumps(values), variables=variables
        )

    def namespace(self, name: str) -> str:
        """Makes one under the restricted level. A workload that would break that gets a warning, which `run` raises."""
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.apply(name, {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        return name

    def apply(self, namespace: str, *manifests: Manifest) -> None:
        self.kubectl(f"-n {namespace} apply --validate=strict -f -", stdin=yaml.safe_dump_all(manifests))

    def get(self, namespace: str, what: str) -> Manifest:
        return json.loads(self.kubectl(f"-n {namespace} get {what} -o json"))

    def admit(self, namespace: str, template: Manifest, name: str = "it") -> Manifest:
        """The spec of the Pod that a controller would make of a template."""
        if not self.kubectl(f"-n {namespace} get serviceaccount default --ignore-not-found"):
            self.kubectl(f"-n {namespace} create serviceaccount default")
        self.apply(namespace, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": template["spec"]})
        return self.get(namespace, f"pod/{name}")["spec"]

    def admit_pod(self, namespace: str, workload: Manifest) -> Manifest:
        """The same for a workload that has been applied."""
        stored = self.get(namespace, f"{workload['kind']}/{workload['metadata']['name']}")
        return self.admit(namespace, stored["spec"]["template"])


@contextmanager
def api_server(folder: Path) -> Iterator[Cluster]:
    """A cluster with no controllers and no node."""
    with Cluster(folder) as cluster:
        cluster.start_etcd()
        cluster.start_api()
        yield cluster


def example(name: str) -> list[Manifest]:
    return list(yaml.safe_load_all((DEPLOY / "examples" / name).read_text()))


def recipe_with(word: str) -> str:
    """The first code block of the Kubernetes reference that has `word`."""
    manual = (DEPLOY.parent / "docs/reference/kubernetes.md").read_text()
    return next(block for block in manual.split("```")[1::2] if word in block).removeprefix("yaml")


def check(folder: Path, config_map: Manifest, *flags: str) -> None:
    (folder / "shipped.yaml").write_text(config_map["data"]["policy.yaml"])
    assert ": ok" in run(SLUICEGATE, "check", *flags, folder / "shipped.yaml")


def kustomize(folder: Path) -> list[Manifest]:
    return list(yaml.safe_load_all(run(BIN / "kubectl", "kustomize", folder)))


def overlay(folder: Path, component: str, *manifests: Manifest, **more: Any) -> list[Manifest]:
    """What a user gets by adding a shipped component to `manifests`."""
    folder.mkdir(exist_ok=True)
    (folder / "own.yaml").write_text(yaml.safe_dump_all(manifests))
    components = [os.path.relpath(DEPLOY / "components" / component, folder)]
    (folder / "kustomization.yaml").write_text(json.dumps({"resources": ["own.yaml"], "components": components} | more))
    return kustomize(folder)


def only(manifests: list[Manifest], kind: str) -> Manifest:
    [found] = [manifest for manifest in manifests if manifest["kind"] == kind]
    return found
