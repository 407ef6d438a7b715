import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from capped import Capped
from parts import Program, eventually, free_address, get


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def mock(stack, tmp_path):
    address = free_address()
    stack.enter_context(Program(tmp_path / "mock.log", sys.executable, Path(__file__).with_name("mock.py"), address))
    eventually(lambda: get(f"http://{address}/v1/models"))
    return f"http://{address}"


@pytest.fixture
def capped(stack, tmp_path, mock):
    return lambda backend=mock, **options: Capped(stack, tmp_path, backend, **options)
