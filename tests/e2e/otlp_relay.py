"""Passes OTLP spans on to a Zipkin port, since the Jaeger that conda-forge has predates OTLP.

Jaeger 1.35 and later take OTLP themselves. Zipkin's tags are all strings.

Usage: otlp_relay.py PORT ZIPKIN_URL
"""

import json
import sys
import urllib.request
from collections.abc import Iterable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

KINDS = {Span.SPAN_KIND_SERVER: "SERVER", Span.SPAN_KIND_CLIENT: "CLIENT"}


def plain(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    return [plain(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)


def tags(attributes: Iterable[KeyValue]) -> dict[str, str]:
    values = {attribute.key: plain(attribute.value) for attribute in attributes}
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}


def zipkin_spans(request: ExportTraceServiceRequest) -> Iterator[dict[str, Any]]:
    for group in request.resource_spans:
        service = tags(group.resource.attributes)["service.name"]
        for span in (span for scope in group.scope_spans for span in scope.spans):
            start, end = span.start_time_unix_nano // 1000, span.end_time_unix_nano // 1000
            failed = span.status.code == Status.STATUS_CODE_ERROR
            converted = {
                "traceId": span.trace_id.hex(),
                "id": span.span_id.hex(),
                "parentId": span.parent_span_id.hex(),
                "name": span.name,
                "kind": KINDS.get(span.kind),
                "timestamp": start,
                "duration": max(1, end - start),
                "localEndpoint": {"serviceName": service},
                "tags": tags(span.attributes) | ({"error": "true"} if failed else {}),
            }
            yield {key: value for key, value in converted.items() if value}


class Relay(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        if self.path != "/v1/traces" or self.headers["content-type"] != "application/x-protobuf":
            self.send_error(400)
            return
        request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
        body = json.dumps(list(zipkin_spans(request))).encode()
        onward = urllib.request.Request(sys.argv[2], body, {"content-type": "application/json"})
        urllib.request.urlopen(onward, timeout=5).close()
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Relay).serve_forever()
