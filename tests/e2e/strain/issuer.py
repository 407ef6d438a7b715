"""An issuer of JWTs whose keys are in a file."""

import base64
import json
import subprocess
import time
from pathlib import Path

from parts import run

NAME = "https://issuer.test"


def _encode(value: bytes | dict[str, object]) -> str:
    data = value if isinstance(value, bytes) else json.dumps(value).encode()
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def unsigned_token(key_id: str, subject: str) -> str:
    """All of a token but its signature."""
    claims = {"iss": NAME, "aud": "gateway", "sub": subject, "exp": int(time.time()) + 86_400}
    return f"{_encode({'alg': 'RS256', 'kid': key_id})}.{_encode(claims)}"


class Issuer:
    def __init__(self, folder: Path) -> None:
        self.key, keys = folder / "issuer.key", folder / "issuer.json"
        run("openssl", "genrsa", "-out", self.key, "2048")
        modulus = bytes.fromhex(run("openssl", "rsa", "-in", self.key, "-noout", "-modulus").partition("=")[2])
        keys.write_text(json.dumps({"keys": [{"kty": "RSA", "kid": "only", "n": _encode(modulus), "e": "AQAB"}]}))
        self.policy = {"issuer": NAME, "audience": "gateway", "jwks": str(keys)}

    def token(self, subject: str) -> str:
        signed, command = unsigned_token("only", subject), ["openssl", "dgst", "-sha256", "-sign", self.key]
        return f"{signed}.{_encode(subprocess.check_output(command, input=signed.encode()))}"
