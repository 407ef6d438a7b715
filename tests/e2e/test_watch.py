"""How discovery follows a scripted API server, which shows the requests that a real one would not."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlparse

from parts import Gateway, eventually


def endpoint_slice(version, *ports):
    endpoints = [{"addresses": ["127.0.0.1"]}] if ports else []
    metadata = {"name": "a", "resourceVersion": version}
    return {"metadata": metadata, "endpoints": endpoints, "ports": [{"port": port} for port in ports]}


def test_a_watch_goes_on_from_its_version_and_lists_again_only_when_that_is_too_old(tmp_path):
    asked = []

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            version = parse_qs(urlparse(self.path).query).get("resourceVersion", ["list"])[0]
            is_for_slices = self.path.startswith("/apis")
            asked.extend([version] if is_for_slices else [])
            replies = {
                "list": {"metadata": {"resourceVersion": "1" if len(asked) == 1 else "9"}, "items": []},
                "1": {"type": "ADDED", "object": endpoint_slice("2", api.server_port)},
                "2": {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "3"}}},
                "3": {"type": "ERROR", "object": {"code": 410}},
            }
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"{json.dumps(replies[version])}\n".encode() if version in replies else b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as api:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        config = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": {"server": f"http://127.0.0.1:{api.server_port}"}}],
            "users": [{"name": "it", "user": {"token": "unused"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        policy = {"pools": {"p": {"discover": {"kubernetes": {"service": "engines"}}}}}
        variables = {"KUBECONFIG": str(tmp_path / "kubeconfig"), "KUBERNETES_SERVICE_HOST": ""}
        with Gateway(tmp_path, policy, variables):
            eventually(lambda: len(asked) >= 6)
        api.shutdown()
    assert asked[:6] == ["list", "1", "2", "3", "list", "9"]
