"""An OTLP receiver on loopback, over gRPC or HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.trace.v1.trace_pb2 import Status


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        self.endpoint, self.received, self.spans = "", b"", []

    def Export(self, request, context=None):
        self.received += request.SerializeToString()
        for process in request.resource_spans:
            resource = _attributes(process.resource)
            self.spans += [_plain(span, resource) for scope in process.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def named(self, name, trace_id):
        """In the order of their start."""
        own = [span for span in self.spans if (span.name, span.trace_id) == (name, trace_id)]
        return sorted(own, key=lambda span: span.start)


def _attributes(message):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in message.attributes}


def _plain(span, resource):
    return SimpleNamespace(
        name=span.name,
        trace_id=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        start=span.start_time_unix_nano,
        has_failed=span.status.code == Status.STATUS_CODE_ERROR,
        attributes=_attributes(span),
        role=resource["headrace.role"],
    )


@contextmanager
def over_grpc():
    receiver, server = Receiver(), grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(receiver, server)
    receiver.endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield receiver
    finally:
        server.stop(None)


@contextmanager
def over_http():
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            receiver.Export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        receiver.endpoint = f"http://127.0.0.1:{server.server_port}/v1/traces"
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield receiver
        finally:
            server.shutdown()
