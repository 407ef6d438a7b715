"""Loads NIXL before torch. Each brings its own protobuf, and NIXL's crashes if it comes second."""

import ctypes
import os
from importlib.util import find_spec
from pathlib import Path

if "UCX_TLS" in os.environ:
    ctypes.CDLL(next(Path(find_spec("nixl_cu12").origin).parent.glob("_bindings*.so")))
