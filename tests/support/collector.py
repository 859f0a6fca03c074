"""An OpenTelemetry collector on loopback, for OTLP over HTTP and over gRPC."""

import functools
import os
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pool, message_factory

from support.server import wait_until

_PACKAGE = "opentelemetry.proto.collector.trace.v1"
_FILES = ["common/v1/common", "resource/v1/resource", "trace/v1/trace"]
_FILES.append("collector/trace/v1/trace_service")


@functools.cache
def _request_type() -> Any:
    """OTLP's own definitions, from the descriptors that protoc compiled into the library."""
    library = Path(os.environ["CONDA_PREFIX"], "lib", "libopentelemetry_proto.so").read_bytes()
    pool = descriptor_pool.DescriptorPool()
    for file in _FILES:
        # A descriptor's first field is its name, and its last the syntax.
        name, syntax = f"opentelemetry/proto/{file}.proto".encode(), b"\x62\x06proto3"
        start = library.index(bytes([0x0A, len(name)]) + name)
        pool.AddSerializedFile(library[start : library.index(syntax, start) + len(syntax)])
    request = pool.FindMessageTypeByName(f"{_PACKAGE}.ExportTraceServiceRequest")
    return message_factory.GetMessageClass(request)


def attributes(item: Any) -> dict[str, Any]:
    """Those of a span or a resource."""
    return {
        pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in item.attributes
    }


class Collector:
    """Keeps every span, and the headers and the resource of the last export.

    A stalled collector takes requests, and answers none until its `with` block ends. With `tls`,
    the files of a certificate and its key, both ports speak TLS.
    """

    def __init__(self, stalled: bool = False, tls: tuple[Path, Path] | None = None) -> None:
        self.spans: list[Any] = []
        self.headers: dict[str, str] = {}
        self.resource: dict[str, Any] = {}
        self._answering = threading.Event()
        if not stalled:
            self._answering.set()
        take = self._take

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers["Content-Length"]))
                headers = {name.lower(): value for name, value in self.headers.items()}
                take(body, headers | {":path": self.path})
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_: object) -> None:
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.http_url = f"{'https' if tls else 'http'}://127.0.0.1:{self._http.server_port}"
        export = grpc.unary_unary_rpc_method_handler(
            lambda body, context: take(body, dict(context.invocation_metadata()))
        )
        service = grpc.method_handlers_generic_handler(
            f"{_PACKAGE}.TraceService", {"Export": export}
        )
        self._grpc = grpc.server(ThreadPoolExecutor(2), [service])
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            self._http.socket = context.wrap_socket(self._http.socket, server_side=True)
            credentials = grpc.ssl_server_credentials([(tls[1].read_bytes(), tls[0].read_bytes())])
            port = self._grpc.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = self._grpc.add_insecure_port("127.0.0.1:0")
        self.grpc_address = f"127.0.0.1:{port}"

    def __enter__(self) -> "Collector":
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()
        self._grpc.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._answering.set()
        self._grpc.stop(None)
        self._http.shutdown()
        self._http.server_close()

    def _take(self, body: bytes, headers: dict[str, str]) -> bytes:
        self.headers = headers
        for group in _request_type().FromString(body).resource_spans:
            self.resource = attributes(group.resource)
            self.spans += [span for scope in group.scope_spans for span in scope.spans]
        self._answering.wait()
        return b""

    def trace(self, trace_id: str, count: int) -> list[Any]:
        """Waits for at least `count` spans of a trace."""

        def found() -> list[Any]:
            return [span for span in self.spans if span.trace_id.hex() == trace_id]

        wait_until(lambda: len(found()) >= count, seconds=20)
        return found()
