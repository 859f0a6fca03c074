"""The stages of gpu.py that check answers, and what all stages share."""

import argparse
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from harness import BUILT, ROOT

ALL_PASS = "all pass"
PROGRAMS = ROOT / "bin"
# Many servers of tiny models share the GPU.
TEST_FLAGS = [
    "--device=cuda",
    "--kv_cache_bytes=64MiB",
    "--adapter_device_bytes=64MiB",
    "--cuda_graph_batch=24",
]


class Figure(NamedTuple):
    label: str
    value: str
    # Empty for a figure that is only reported.
    target: str = ""
    met: bool = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tests", default="", help="only the Python tests that match, as for -k")
    parser.add_argument("--workers", type=int, default=6, help="for the Python tests")
    parser.add_argument("--tiny_benchmarks", action="store_true", help="for the emulation")


def launcher(name: str, serve_flags: Sequence[str] = ()) -> Path:
    """Writes a script that runs a program on the kit's libraries and this Python's PyTorch.

    Python itself must not load the kit's. `serve_flags` are defaults for `loraplex serve`.
    """
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        sys.exit("This Python has no PyTorch.")
    site = Path(torch.origin).parents[1]
    folders = [site / "torch/lib", site / "nvidia/cu13/lib", site / "nvidia/nccl/lib", ROOT / "lib"]
    # An emulated kit has none, and runs on those that it was linked to.
    search = shlex.quote(
        os.pathsep.join(map(str, folders if folders[-1].exists() else folders[-1:]))
    )
    # Where the Python tests look for the server.
    script = BUILT / name
    BUILT.mkdir(exist_ok=True)
    script.write_text(
        "#!/bin/sh\n"
        f'export LD_LIBRARY_PATH={search}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"\n'
        f'if [ "$1" = serve ]; then shift; set -- serve {shlex.join(serve_flags)} "$@"; fi\n'
        f'exec {shlex.quote(str(PROGRAMS / name))} "$@"\n'
    )
    script.chmod(0o755)
    return script


def logged(*command: str | Path, **environment: str) -> tuple[int, str]:
    """Runs a command, and copies its output to the stage's log as it comes."""
    print("$", *command)
    lines = []
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            print(line, end="")
    return process.returncode, "".join(lines)


def cases(label: str, *command: str | Path, **environment: str) -> Figure:
    """A run in which every case was skipped, as they are without a GPU, misses its target."""
    status, output = logged(*command, **environment)
    passed = len(re.findall(r"^(\[ +OK \]|passed:) ", output, re.MULTILINE))
    return Figure(label, f"{passed} pass, exit {status}", ALL_PASS, status == 0 and passed > 0)


def kernels(options: argparse.Namespace) -> Iterator[Figure]:
    yield cases("each launch", launcher("launches_test"))
    yield cases("with LibTorch", launcher("kernels_test"), "--gtest_filter=Gpu/*")
    yield cases("whole models", launcher("executor_test"))


def sanitizer(options: argparse.Namespace) -> Iterator[Figure]:
    """The tool may run one kernel at a time, so those that wait for each other are left out."""
    tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"

    def under(
        check: str, label: str, *command: str | Path, **environment: str
    ) -> Callable[[], Figure]:
        sanitize = [tool, f"--tool={check}", "--target-processes=all", "--error-exitcode=9"]
        return lambda: cases(f"{check}, {label}", *sanitize, *command, **environment)

    # Without a device it only names its cases.
    _, listing = logged(launches := launcher("launches_test"), CUDA_VISIBLE_DEVICES="")
    names = [name for name in re.findall(r": (\w+)$", listing, re.MULTILINE) if "Peers" not in name]
    each: list[str | Path] = [
        "sh",
        "-c",
        'for name; do "$0" "$name" || exit; done',
        launches,
        *names,
    ]
    tuned = [str(launcher("kernels_test")), "--gtest_filter=Gpu/*CUDA_*"]
    # One of these tests takes all free memory, which the tool needs too.
    models = [str(launcher("executor_test")), "--gtest_filter=-*Peer*:*Nccl*:*SharedOut*"]
    runs = [
        *(under(check, "each launch", *each) for check in ["memcheck", "synccheck", "racecheck"]),
        # With LibTorch's cache, a write past a tensor would stay within an allocation.
        under("memcheck", "with LibTorch", *tuned, PYTORCH_NO_CUDA_MEMORY_CACHING="1"),
        under("memcheck", "whole models", *models),
    ]
    with ThreadPoolExecutor(len(runs)) as pool:
        for done in as_completed([pool.submit(run) for run in runs]):
            yield done.result()


def benchmarks(options: argparse.Namespace) -> Iterator[Figure]:
    status, _ = logged(
        launcher("launches_benchmark"), *(["tiny"] if options.tiny_benchmarks else [])
    )
    yield Figure("each kernel's speed is in the log", f"exit {status}", "exit 0", status == 0)


def python_tests(
    options: argparse.Namespace, label: str, files: str, selection: str, *serve_flags: str
) -> Iterator[Figure]:
    """Runs some of tests/ on the GPU. Their oracle is transformers + PEFT, on the CPU."""
    launcher("loraplex", [*TEST_FLAGS, *serve_flags])
    # The tests compile the protos as they start.
    if not (site := ROOT / "site").exists() and (wheels := list(ROOT.glob("wheels/*.whl"))):
        install = ["install", "--quiet", "--no-index", "--no-deps", "--target", str(site)]
        subprocess.run([sys.executable, "-m", "pip", *install, *wheels], check=True)
    status, output = logged(
        sys.executable,
        *("-m", "pytest", "-q", "-rPf", "--tb=short", f"--numprocesses={options.workers}"),
        *(f"tests/test_{name}.py" for name in files.split()),
        *("-k", " and ".join(f"({part})" for part in (selection, options.tests) if part)),
        PYTHONPATH=os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
    )
    counts = re.findall(r"\d+ (?:passed|failed|errors?)", output.splitlines()[-1])
    yield Figure(label, ", ".join(counts), ALL_PASS, status == 0)
    errors = re.findall(r"^mean error ([\d.]+), transformers' ([\d.]+)", output, re.MULTILINE)
    if errors:
        worst = max(float(ours) / float(theirs) for ours, theirs in errors)
        yield Figure(
            "  worst 16-bit error over PEFT's", f"{worst:.2f}x", "1.5x at most", worst <= 1.5
        )


def parity(options: argparse.Namespace) -> Iterator[Figure]:
    yield from python_tests(options, "dense and MoE", "parity moe", "not same_bits")


def features(options: argparse.Namespace) -> Iterator[Figure]:
    # Only the CPU's kernels give the same bits alone and batched, and the examples need a download.
    files, selection = "adapter_kinds quantized", "not same_bits and not example_adapters"
    yield from python_tests(options, "adapter kinds, quantized bases", files, selection)
