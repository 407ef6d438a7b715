import pytest
from browsing import browser, page  # noqa: F401
from parts import Gateway, Jaeger, Llama


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="session")
def engines(folder):
    with Llama(folder) as first, Llama(folder) as second:
        yield [first.ready(), second.ready()]


@pytest.fixture(scope="session")
def jaeger(folder):
    with Jaeger(folder) as jaeger:
        yield jaeger.ready()


@pytest.fixture(scope="session")
def gateway(folder, engines, jaeger):
    policy = {
        "pools": {"smol": {"backends": [engine.url for engine in engines]}},
        "aliases": {"default": "smol"},
        "telemetry": {"otlp_endpoint": jaeger.otlp},
    }
    with Gateway(folder, policy) as gateway:
        yield gateway.ready()
