"""Runs every check and timing of the CUDA back end, from the folder that tools/gpu_kit.py packs.

    python3 bench/gpu.py                 all stages
    python3 bench/gpu.py kernels gpu-1   some of them

A stage that fails or runs out of time stops no other. Each one's output goes to LOGS/STAGE.log, and
a table of all figures comes last. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import gpu_checks
import gpu_timings
from gpu_checks import ALL_PASS, Figure

STAGES: dict[str, Callable[[argparse.Namespace], Iterator[Figure]]] = {
    "kernels": gpu_checks.kernels,
    "parity": gpu_checks.parity,
    "ceilings": gpu_timings.ceilings,
    "gpu-1": gpu_timings.alone,
    "gpu-64": gpu_timings.batched,
    "gpu-moe": gpu_timings.experts,
    "peft": gpu_timings.against_peft,
    "gpu-256": gpu_timings.streams,
    "no-side": gpu_timings.one_stream,
    "sanitizer": gpu_checks.sanitizer,
    "features": gpu_checks.features,
    "ranks": gpu_timings.ranks,
    "quantized": gpu_timings.quantized,
    "benchmarks": gpu_checks.benchmarks,
}
FIGURE_MARK = "figure: "


def run_stage(name: str, options: argparse.Namespace) -> list[Figure]:
    """In a process group of its own, so that its memory and its servers end with it."""
    log = options.logs / f"{name}.log"
    began = time.monotonic()
    command = [sys.executable, "-u", __file__, *sys.argv[1:], f"--inside={name}"]
    with (
        log.open("w") as sink,
        subprocess.Popen(command, stdout=sink, stderr=sink, start_new_session=True) as process,
    ):
        try:
            ending = "finished" if process.wait(options.seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            ending = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    lines = log.read_text(errors="replace").splitlines()
    figures = [
        Figure(*json.loads(line.removeprefix(FIGURE_MARK)))
        for line in lines
        if line.startswith(FIGURE_MARK)
    ]
    if ending != "finished":
        figures.append(Figure("the stage", ending, "finished", False))
    print(f"{name}: {ending} after {time.monotonic() - began:.0f} s", flush=True)
    if ending != "finished" or any(f.target == ALL_PASS and not f.met for f in figures):
        print(*(f"    {line[:200]}" for line in lines[-12:]), sep="\n", flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--logs", type=Path, default=Path("logs"))
    parser.add_argument("--seconds", type=float, default=540, help="the limit for each stage")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    gpu_checks.add_arguments(parser)
    gpu_timings.add_arguments(parser)
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"no stage is named {unknown[0]}")
    if not gpu_checks.PROGRAMS.is_dir():
        parser.error("run the copy in the folder that tools/gpu_kit.py packs")

    if options.inside:
        for figure in STAGES[options.inside](options):
            print(FIGURE_MARK + json.dumps(figure))
        return

    options.logs.mkdir(parents=True, exist_ok=True)
    results = {name: run_stage(name, options) for name in options.stages or STAGES}
    print()
    for name, figures in results.items():
        for label, value, target, met in figures:
            verdict = f"   target: {target:<14}{'met' if met else 'MISSED'}" if target else ""
            print(f"{name:<11}{label:<46}{value:>18}{verdict}")
    sys.exit(any(not figure.met for figures in results.values() for figure in figures))


if __name__ == "__main__":
    main()
