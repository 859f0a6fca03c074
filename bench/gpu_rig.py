"""Runs gpu.py's workloads on random weights. Stages share its server and what it has measured."""

import argparse
import json
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from gpu_adapters import Adapters, AdapterStore
from gpu_stage import PROGRAMS, write_launcher
from harness import ROOT, Server, output_of, serve

RANK = 16
SCHEMES: dict[str, dict[str, object]] = {
    "bf16": {},
    "fp8": {"quantize": "fp8"},
    "fp8-kv": {"quantize": "fp8", "kv_cache_dtype": "fp8"},
    "w8a16": {"quantize": "w8a16"},
    "w4a16": {"quantize": "w4a16"},
    "w8a8": {"quantize": "w8a8"},
    "no-side": {"cuda_side_stream": False},
}
# Only a limit. All adapters of the dense model stay loaded under it, as do those of the MoE.
ADAPTER_CACHE_BYTES = 32 << 30
WARM_UP_REQUESTS = 16
# Beside the MoE's weights, a smaller card's default share does not hold its adapters.
LARGE_CARD_MIB = 128 << 10


def default_scratch() -> Path:
    """In memory if there is room, since the adapters of all stages come to 27 GB."""
    memory = Path("/dev/shm")
    roomy = memory.is_dir() and shutil.disk_usage(memory).total > 48 << 30
    return (memory if roomy else Path(tempfile.gettempdir())) / "loraplex-gpu"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--binary", type=Path, default=PROGRAMS / "loraplex")
    parser.add_argument("--baseline", type=Path, help="an older loraplex, for the stage `long`")
    parser.add_argument(
        "--serve_flags", type=shlex.split, default=[], help="more flags for the servers measured"
    )
    parser.add_argument(
        "--scratch",
        type=Path,
        default=default_scratch(),
        help="keeps adapters and ceilings for later runs (default: %(default)s)",
    )
    parser.add_argument("--dense_model", type=Path, default=ROOT / "bench/dense-8b")
    parser.add_argument("--moe_model", type=Path, default=ROOT / "bench/moe-30b")
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--prompt_tokens", type=int, default=512)
    parser.add_argument("--output_tokens", type=int, default=256)
    parser.add_argument("--long_tokens", type=int, default=32_000)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--gemm_size", type=int, default=8192, help="of the ceilings' matrices")


class Setup(NamedTuple):
    """What decides whether two workloads can share a server."""

    moe: bool = False
    scheme: str = "bf16"
    baseline: bool = False
    traced: bool = False
    more_flags: tuple[tuple[str, object], ...] = ()


class Load(NamedTuple):
    rows: int
    adapters: int = 0
    rank: int = RANK
    setup: Setup = Setup()


class Run(NamedTuple):
    rate: float
    # In seconds.
    step: float


def card_mib() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    return min(map(int, output_of(*query).split())) if shutil.which(query[0]) else 0


class Rig:
    """Keeps one server at a time, since each takes all of the GPU's memory."""

    def __init__(self, options: argparse.Namespace, loads: Iterable[Load]) -> None:
        """Starts to write the adapters of `loads`."""
        self.options = options
        self._folder = tempfile.TemporaryDirectory(prefix="loraplex-gpu-")
        self.trace = Path(self._folder.name, "trace")
        self._wanted = [self.adapters(load) for load in loads]
        self._store = AdapterStore(options.scratch, self.launcher(Setup()), self._wanted)
        self._stack = ExitStack()
        self._running: tuple[Setup, Server] | None = None
        self._warm: set[tuple[bool, int]] = set()
        self._runs: dict[Load, Run] = {}

    def model(self, setup: Setup) -> Path:
        path: Path = self.options.moe_model if setup.moe else self.options.dense_model
        return path

    def config(self, setup: Setup) -> Any:
        return json.loads((self.model(setup) / "config.json").read_text())

    def adapters(self, load: Load) -> Adapters:
        return Adapters(self.model(load.setup), load.adapters, load.rank)

    def launcher(self, setup: Setup) -> Path:
        folder = Path(self._folder.name)
        if setup.baseline:
            return write_launcher(folder / "baseline", self.options.baseline)
        tracer = PROGRAMS / "libkernel_tracer.so"
        tracing = {
            "KERNEL_TRACE": self.trace,
            "CUDA_INJECTION64_PATH": tracer,
            "LD_PRELOAD": tracer,
        }
        return write_launcher(
            folder / ("traced" if setup.traced else "loraplex"),
            self.options.binary,
            overrides=self.options.serve_flags,
            environment=tracing if setup.traced else None,
        )

    def server(self, setup: Setup) -> Server:
        """With default flags, but for those that the workloads cannot do without."""
        if self._running and self._running[0] == setup:
            return self._running[1]
        self.stop_server()
        model = self.model(setup)
        more = SCHEMES[setup.scheme] | dict(setup.more_flags)
        if setup.moe and card_mib() < LARGE_CARD_MIB:
            needed = max(each.bytes for each in self._wanted if each.model == model)
            more["adapter_device_bytes"] = int(1.02 * needed) + (64 << 20)
        server = self._stack.enter_context(
            serve(
                argparse.Namespace(
                    binary=self.launcher(setup), model=model, threads=0, kv_cache_bytes=0
                ),
                self._store.folder(model),
                device="cuda",
                speculate=None,
                random_weights=True,
                adapter_cache_bytes=ADAPTER_CACHE_BYTES,
                **more,
            )
        )
        print(f"{setup} started in {server.start_seconds:.1f} s, with {more}")
        self._running = setup, server
        self._store.wait()
        return server

    def stop_server(self) -> None:
        if self._running:
            server = self._running[1]
            lines = server.log.read_text(errors="replace").splitlines()
            print(*(line for line in lines if " code=OK " not in line), sep="\n")
            # Quicker than letting it free its memory piece by piece.
            server.process.kill()
        self._stack.close()
        self._running = None
        self._warm.clear()

    def close(self) -> None:
        self.stop_server()
        self._folder.cleanup()

    def bench(self, load: Load, **settings: object) -> Any:
        """The report of `loraplex bench`, which first loads the adapters, untimed."""
        usual = {
            "concurrency": load.rows,
            "num_adapters": load.adapters,
            "adapter_prefix": self.adapters(load).prefix,
            "prompt_tokens": self.options.prompt_tokens,
            "output_tokens": self.options.output_tokens,
            "repeats": 1,
        }
        report = self.server(load.setup).bench(**usual | settings)
        shown = ["seconds", "output_tokens_per_second", "time_to_first_token_ms"]
        print(load, settings, {name: report[name] for name in [*shown, "time_between_tokens_ms"]})
        return report

    def warm_up(self, load: Load) -> None:
        """Prompts of the full length, since libraries load a shape's kernels at its first use."""
        self.server(load.setup)
        if (kind := (load.rows > 1, load.rank if load.adapters else 0)) not in self._warm:
            few = min(load.rows, WARM_UP_REQUESTS)
            self.bench(load._replace(rows=few, adapters=min(load.adapters, few)), output_tokens=2)
            self._warm.add(kind)

    def run(self, load: Load) -> Run:
        if load not in self._runs:
            self.warm_up(load)
            report = self.bench(load, repeats=self.options.repeats)
            self._runs[load] = Run(
                report["output_tokens_per_second"]["p50"],
                # A tiny model's tokens may all arrive at once, and stages divide by this.
                max(report["time_between_tokens_ms"]["p50"] / 1000, 1e-9),
            )
        return self._runs[load]

    def script(self, name: str, *arguments: str) -> Any:
        """What a script beside this one prints, given the GPU to itself."""
        self.stop_server()
        output = output_of(sys.executable, ROOT / "bench" / name, *arguments)
        return json.loads(output.splitlines()[-1])

    def ceilings(self, anew: bool = False) -> Any:
        """As gpu_ceilings.py prints them."""
        file = self.options.scratch / f"ceilings-{self.options.gemm_size}.json"
        if anew or not file.exists():
            found = self.script("gpu_ceilings.py", str(self.options.gemm_size))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(found))
        return json.loads(file.read_text())
