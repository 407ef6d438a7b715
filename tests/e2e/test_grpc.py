"""Spans over gRPC, to a receiver that is built on the official OpenTelemetry and gRPC packages."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services
from parts import Authority, Engine, Gateway, eventually, free_address


class Receiver(services.TraceServiceServicer):
    """It is unavailable for the first export, and rejects one span of the second."""

    def __init__(self):
        self.calls, self.names, self.metadata = 0, set(), {}

    def Export(self, request, context):
        self.calls += 1
        if self.calls == 1:
            context.abort(grpc.StatusCode.UNAVAILABLE, "starting")
        self.metadata = dict(context.invocation_metadata())
        self.names |= {span.name for span in request.resource_spans[0].scope_spans[0].spans}
        return messages.ExportTraceServiceResponse(partial_success={"rejected_spans": 1, "error_message": "no"})


@pytest.mark.parametrize("how", ["variables", "policy and TLS"])
def test_spans_arrive_over_grpc(how, tmp_path):
    receiver, server, address = Receiver(), grpc.server(ThreadPoolExecutor(1)), free_address()
    services.add_TraceServiceServicer_to_server(receiver, server)
    variables, telemetry = {"OTEL_EXPORTER_OTLP_HEADERS": "x-team=a%20b"}, {}
    if how == "variables":
        server.add_insecure_port(address)
        settings = {"ENDPOINT": f"http://{address}", "PROTOCOL": "grpc", "COMPRESSION": "gzip", "TIMEOUT": "soon"}
        variables |= {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in settings.items()}
        variables |= {"OTEL_TRACES_SAMPLER": "xray", "OTEL_RESOURCE_ATTRIBUTES": "=,%"}
    else:
        authority = Authority(tmp_path, "ca")
        cert, key = (Path(file).read_bytes() for file in authority.issue("collector", "IP:127.0.0.1"))
        server.add_secure_port(address, grpc.ssl_server_credentials([(key, cert)]))
        telemetry = {"otlp_endpoint": f"https://{address}", "otlp_protocol": "grpc", "tls": {"ca": authority.cert}}
    server.start()
    try:
        with Engine(tmp_path) as engine:
            policy = {"pools": {"p": {"backends": engine.url}}, "telemetry": telemetry}
            with Gateway(tmp_path, policy, variables) as gateway:
                gateway.ready().openai().completions.create(model="m", prompt="hi", max_tokens=1)
                eventually(lambda: gateway.status()["telemetry"]["rejected_spans"] == 1)
    finally:
        server.stop(None)
    assert {"text_completion m", "attempt"} <= receiver.names
    assert (receiver.calls, receiver.metadata["x-team"]) == (2, "a b")
