"""A real kubelet and containerd, and images made without a Docker engine."""

import hashlib
import io
import json
import tarfile
from pathlib import Path
from typing import Any

from cluster import Cluster
from parts import PARTS, Program, eventually, run

RUNTIME = PARTS / "runtime"
PATH = f"{RUNTIME}/usr/bin:{RUNTIME}/usr/sbin:{PARTS}/kubelet/bin:/usr/bin:/usr/sbin"

# The containers stay in the caller's cgroup, and the kernel is given no profile and no priorities.
CONTAINERD = """version = 2
root = "{folder}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
grpc.address = "{folder}/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_cgroup = true
disable_apparmor = true
cni = {{ bin_dir = "{runtime}/usr/lib/cni", conf_dir = "{folder}/cni" }}
"""


class Node(Program):
    """Killing it ends all its processes, since they are in its PID namespace."""

    def __init__(self, cluster: Cluster) -> None:
        self.folder = folder = cluster.folder
        (folder / "containerd.toml").write_text(CONTAINERD.format(folder=folder, runtime=RUNTIME))
        ipam = {"type": "host-local", "subnet": "198.51.100.0/24", "routes": [{"dst": "203.0.113.1/32"}]}
        bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": ipam}
        (folder / "cni").mkdir()
        (folder / "cni/pods.conflist").write_text(
            json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]})
        )
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{folder}/containerd.sock",
            "authentication": {"x509": {"clientCAFile": cluster.authority.cert}},
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "oomScoreAdj": 0,
            "protectKernelDefaults": True,
            "makeIPTablesUtilChains": False,
            "resolvConf": "",
            "volumePluginDir": f"{folder}/volume-plugins",
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
        }
        (folder / "kubelet.json").write_text(json.dumps(kubelet))
        unshare = ["unshare", "--mount", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"]
        init = Path(__file__).with_name("node-init")
        super().__init__(folder / "node.log", *unshare, init, folder, cluster.config, variables={"PATH": PATH})

    def load(self, name: str, root: Path, *entrypoint: str, variables: tuple[str, ...] = ()) -> None:
        """Makes an image of one layer from the files under `root`."""
        layer, archive = io.BytesIO(), self.folder / "image.tar"
        with tarfile.open(fileobj=layer, mode="w") as files:
            files.add(root, ".")
        with tarfile.open(archive, "w") as image:

            def add(path: str, data: bytes) -> None:
                entry = tarfile.TarInfo(path)
                entry.size = len(data)
                image.addfile(entry, io.BytesIO(data))

            def blob(kind: str, content: Any) -> dict[str, Any]:
                data = content if isinstance(content, bytes) else json.dumps(content).encode()
                digest = hashlib.sha256(data).hexdigest()
                add(f"blobs/sha256/{digest}", data)
                return {
                    "mediaType": f"application/vnd.oci.image.{kind}",
                    "digest": f"sha256:{digest}",
                    "size": len(data),
                }

            layers = [blob("layer.v1.tar", layer.getvalue())]
            config = {
                "architecture": "amd64",
                "os": "linux",
                "rootfs": {"type": "layers", "diff_ids": [layers[0]["digest"]]},
            }
            config["config"] = {"Entrypoint": entrypoint, "User": "65532:65532", "Env": variables}
            manifest = blob(
                "manifest.v1+json", {"schemaVersion": 2, "config": blob("config.v1+json", config), "layers": layers}
            )
            manifest["annotations"] = {"io.containerd.image.name": f"localhost/{name}:1"}
            add("index.json", json.dumps({"schemaVersion": 2, "manifests": [manifest]}).encode())
            add("oci-layout", b'{"imageLayoutVersion": "1.0.0"}')
        ctr = [RUNTIME / "usr/bin/ctr", "--address", self.folder / "containerd.sock", "--namespace", "k8s.io"]
        eventually(lambda: run(*ctr, "images", "import", "--no-unpack", archive) is not None)

    def load_busybox(self) -> None:
        root = self.folder / "busybox"
        run("install", "-D", RUNTIME / "bin/busybox", root / "busybox")
        self.load("busybox", root, "/busybox", "sh", "-c")
        self.load("pause", root, "/busybox", "sleep", "inf")
