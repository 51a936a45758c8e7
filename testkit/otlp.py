"""An OTLP receiver, over HTTP and gRPC, on the protocol's own definitions."""

import contextlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from testkit.support import serving


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.metrics, self.raw = [], set(), b""

    def Export(self, request, _=None):
        self.raw += request.SerializeToString()
        self.spans += [span for group in request.resource_spans for scope in group.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def run_traces(self, run_id):
        """The spans of each of the run's trials, by trace id."""
        by_trace = defaultdict(list)
        for span in list(self.spans):
            by_trace[span.trace_id.hex()].append(span)
        roots = [span for span in self.spans if span.name == "trial" and attributes(span)["evalplane.run.id"] == run_id]
        return {root.trace_id.hex(): by_trace[root.trace_id.hex()] for root in roots}

    @contextlib.contextmanager
    def over_http(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.path == "/v1/traces":
                    receiver.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
                else:
                    groups = metrics_service_pb2.ExportMetricsServiceRequest.FromString(body).resource_metrics
                    receiver.metrics |= {
                        metric.name for group in groups for scope in group.scope_metrics for metric in scope.metrics
                    }
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        with serving(Handler) as url:
            yield url

    @contextlib.contextmanager
    def over_grpc(self):
        server = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


def attributes(span):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}


def paths(spans):
    """Each span as `trial > attempt > box`. One whose parent is missing starts with `?`."""
    by_id = {span.span_id: span for span in spans}

    def path(span):
        if not span.parent_span_id:
            return span.name
        return f"{path(by_id[span.parent_span_id]) if span.parent_span_id in by_id else '?'} > {span.name}"

    return sorted(map(path, spans))
