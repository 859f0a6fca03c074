"""Clients of a server's HTTP front. Start the server with `http_address=ANY_PORT`."""

import json
import socket
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from support.server import TIMEOUT_SECONDS, Process

ANY_PORT = "127.0.0.1:0"


def http_port(process: Process) -> int:
    return int(process.wait_for_log(r"serving HTTP on \S+:(\d+)")[1])


def http_client(process: Process, scheme: str = "http", **options: Any) -> httpx.Client:
    url = f"{scheme}://127.0.0.1:{http_port(process)}"
    options = {"verify": False, "timeout": TIMEOUT_SECONDS} | options
    return httpx.Client(base_url=url, trust_env=False, **options)


def connect(process: Process) -> socket.socket:
    return socket.create_connection(("127.0.0.1", http_port(process)), TIMEOUT_SECONDS)


def raw_post(body: dict[str, Any], key: str = "") -> bytes:
    """A request to /v1/completions, for clients that must misbehave."""
    text = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {key}\r\n"
    return f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode()


class Metrics:
    """One scrape, as Prometheus's own parser reads it."""

    def __init__(self, client: httpx.Client) -> None:
        families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        return sum(
            s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()
        )

    def labels(self, name: str) -> list[dict[str, str]]:
        return [sample.labels for sample in self.samples if sample.name == name]
