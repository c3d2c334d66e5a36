"""An OTLP receiver, over gRPC and over HTTP, made of the protocol's own stubs."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc

from tests.support.ports import free_port


class Span(NamedTuple):
    service: str
    name: str
    id: str
    parent: str
    start: int
    end: int
    failed: bool
    attributes: dict


def _value(wrapped):
    value = getattr(wrapped, wrapped.WhichOneof("value"))
    return [*map(_value, value.values)] if wrapped.HasField("array_value") else value


def _attributes(owner):
    return {each.key: _value(each.value) for each in owner.attributes}


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.requests = []
        self.ports = {"grpc": free_port(), "http/protobuf": free_port()}

    def variables(self, protocol):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.ports[protocol]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "no_proxy": "127.0.0.1",
        }

    def Export(self, request, context):
        self.requests.append(request)
        return pb.ExportTraceServiceResponse()

    def trace(self, trace_id):
        return [
            Span(
                _attributes(source.resource)["service.name"].removeprefix("prefixgate-"),
                *(span.name, span.span_id.hex(), span.parent_span_id.hex()),
                *(span.start_time_unix_nano, span.end_time_unix_nano),
                span.status.code == span.status.STATUS_CODE_ERROR,
                _attributes(span),
            )
            for request in list(self.requests)
            for source in request.resource_spans
            for scope in source.scope_spans
            for span in scope.spans
            if span.trace_id.hex() == trace_id
        ]

    @contextlib.contextmanager
    def listening(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.path == "/v1/traces":
                    receiver.Export(pb.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200 if self.path == "/v1/traces" else 404)
                self.end_headers()

            def log_message(self, *arguments):
                pass

        server = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, server)
        server.add_insecure_port(f"127.0.0.1:{self.ports['grpc']}")
        server.start()
        with ThreadingHTTPServer(("127.0.0.1", self.ports["http/protobuf"]), Handler) as http:
            threading.Thread(target=http.serve_forever, args=(0.05,), daemon=True).start()
            try:
                yield self
            finally:
                http.shutdown()
                server.stop(None)
