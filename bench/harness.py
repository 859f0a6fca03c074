"""What the benchmark scripts share: running the binary, and printing figures against targets."""

import argparse
import hashlib
import json
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BUILT = ROOT / "bazel-bin"
GENERATING_EXAMPLES = ("json", "pirate", "shout")
Samples = dict[str, list[float]]
# A label, a figure, its target and whether that is met.
Target = tuple[str, str, str, bool]


def flags(**values: object) -> list[str]:
    """None leaves a flag out."""
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_adapters(options: argparse.Namespace, folder: Path, count: int, **more: object) -> Path:
    """Writes synthetic-0 and on into `folder`, and returns it. `options` has binary and model."""
    settings = flags(write_adapters=folder, model=options.model, num_adapters=count, **more)
    output_of(options.binary, "bench", *settings)
    return folder


def write_key(path: Path) -> str:
    key = secrets.token_hex(16)
    path.write_text(key)
    return key


def write_tenants(folder: Path, entries: dict[str, dict[str, Any]]) -> Path:
    """Gives each tenant a new key, in folder/NAME.key, and returns the tenants file."""
    tenants = {}
    for name, entry in entries.items():
        digest = hashlib.sha256(write_key(folder / f"{name}.key").encode()).hexdigest()
        tenants[name] = {"key_sha256": [digest]} | entry
    path = folder / "tenants.json"
    path.write_text(json.dumps({"version": 1, "tenants": tenants}))
    return path


@dataclass
class Server:
    binary: Path
    process: subprocess.Popen[bytes]
    log: Path
    address: str
    start_seconds: float

    @property
    def pid(self) -> int:
        return self.process.pid

    def channel(self, library: Any) -> Any:
        """`library` is grpc or grpc.aio."""
        return library.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])

    def peak_resident_bytes(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0])

    def bench(self, *tenants: str, **settings: object) -> Any:
        """The report of `loraplex bench`. Each of `tenants` is a value for --tenant."""
        arguments = flags(grpc_address=self.address, **settings)
        arguments += [f"--tenant={tenant}" for tenant in tenants]
        report = json.loads(output_of(self.binary, "bench", "--json", *arguments))
        if report["preemptions"]:
            sys.exit("The server ran out of KV cache: raise --kv_cache_bytes.")
        return report


@contextmanager
def serve(options: argparse.Namespace, adapter_dir: Path, **more: object) -> Iterator[Server]:
    """`options` has binary, model, threads and kv_cache_bytes.

    Speculation is off unless `more` says otherwise, since answers to random prompts loop.
    """
    settings = flags(
        model=options.model,
        adapter_dir=adapter_dir,
        grpc_address="127.0.0.1:0",
        http_address="",
        dtype="bfloat16",
        threads=options.threads,
        kv_cache_bytes=options.kv_cache_bytes,
        **{"device": "cpu", "speculate": "off"} | more,
    )
    began = time.monotonic()
    with (
        tempfile.NamedTemporaryFile("w", suffix=".log") as sink,
        subprocess.Popen([options.binary, "serve", *settings], stderr=sink) as process,
    ):
        log = Path(sink.name)
        try:
            while not (
                ready := re.search(r"listening on (\S+:\d+)(?s:.*)\bready", log.read_text())
            ):
                if process.poll() is not None:
                    sys.exit(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.01)
            yield Server(options.binary, process, log, ready[1], time.monotonic() - began)
        finally:
            process.terminate()


def record(samples: Samples, **figures: float) -> None:
    """Keeps and prints one round's figures."""
    for name, value in figures.items():
        samples[name].append(value)
    print(", ".join(f"{name} {value:.2f}" for name, value in figures.items()), flush=True)


def print_targets(targets: Sequence[Target]) -> bool:
    """Returns whether all are met."""
    print()
    for label, value, target, met in targets:
        print(f"{label:<34}{value:>9}   target: {target:<14}{'met' if met else 'MISSED'}")
    return all(met for *_, met in targets)
