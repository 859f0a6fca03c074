"""Runs every check and timing of the CUDA back end, from the folder that tools/gpu_kit.py packs.

    python3 bench/gpu.py                      all stages that need no more flags
    python3 bench/gpu.py kernels gpu-1        some of them, in that order
    python3 bench/gpu.py --together checks    a group, side by side

A stage that fails or runs out of time stops no other. Figures are printed as they come, and those
with targets again at the end. LOGS/report.txt has the same, and LOGS/stages.log all other output.
Exits with 1 if a target is missed.
"""

import argparse
import functools
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import gpu_checks
import gpu_perplexity
import gpu_profile
import gpu_rig
import gpu_timings
from gpu_stage import PROGRAMS, SITE, Figure

CHECKS: dict[str, Callable[[argparse.Namespace], Iterator[Figure]]] = {
    "kernels": gpu_checks.kernels,
    "parity": gpu_checks.parity,
    "features": gpu_checks.features,
    "families": gpu_checks.families,
    "sanitizer": gpu_checks.sanitizer,
    "memory": gpu_checks.memory,
    "benchmarks": gpu_checks.benchmarks,
}
# In an order that starts few servers.
MEASUREMENTS: dict[str, Callable[[gpu_rig.Rig], Iterator[Figure]]] = {
    "ceilings": gpu_timings.ceilings,
    "gpu-1": gpu_timings.alone,
    "gpu-64": gpu_timings.batched,
    "high-ranks": gpu_timings.high_ranks,
    "long": gpu_timings.long_prompt,
    **{scheme: functools.partial(gpu_timings.quantized, scheme) for scheme in gpu_timings.GAINS},
    "gpu-moe": gpu_timings.experts,
    "peft": gpu_timings.against_peft,
    "gpu-256": gpu_timings.streams,
    "no-side": gpu_timings.one_stream,
    "ranks": gpu_timings.ranks,
    "perplexity": gpu_perplexity.perplexity,
    "profile": gpu_profile.profile,
}
STAGES = [*CHECKS, *MEASUREMENTS]
SIDE_BY_SIDE = ["kernels", "parity", "features", "sanitizer"]
QUANTIZED = ["fp8", "fp8-kv", "w8a16", "w4a16"]
GROUPS = {
    "checks": [*SIDE_BY_SIDE, "families", "memory"],
    "quantized": QUANTIZED,
    "targets": ["ceilings", "gpu-1", "gpu-64", "high-ranks", "long", *QUANTIZED, "gpu-moe"],
}
# A worker's messages begin with this, which sets them apart from its other output.
MARK = "to gpu.py: "


def send(message: Figure | str) -> None:
    # In one write, since a stage's threads print too.
    print(f"{MARK}{json.dumps(message)}\n", end="")


def work(names: Sequence[str], options: argparse.Namespace) -> None:
    """Sends each figure, and how each stage ended."""
    loads = [load for name in names for load in gpu_timings.loads_of(name, options)]
    loads += [each.load(options) for each in options.profile if "profile" in names]
    with closing(gpu_rig.Rig(options, loads)) as rig:
        for name in names:
            try:
                if name in CHECKS:
                    rig.stop_server()
                for figure in CHECKS[name](options) if name in CHECKS else MEASUREMENTS[name](rig):
                    send(figure)
                send("finished")
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                # Prints the server's log, which usually says why.
                rig.stop_server()
                print(error)
                send("failed")


class Supervisor:
    """Runs stages in workers, and reports for them."""

    def __init__(self, options: argparse.Namespace) -> None:
        options.logs.mkdir(parents=True, exist_ok=True)
        self._seconds = options.seconds
        self._report = (options.logs / "report.txt").open("a", buffering=1)
        self._log = (options.logs / "stages.log").open("a", buffering=1)
        self._lock = threading.Lock()
        self._began = time.monotonic()
        self._workers: set[int] = set()
        self.judged: list[tuple[str, Figure]] = []

    def say(self, *lines: str) -> None:
        with self._lock:
            for sink in sys.stdout, self._report:
                print(*lines, sep="\n", file=sink, flush=True)

    def show(self, stage: str, figure: Figure) -> None:
        label, value, target, met = figure
        verdict = f"   target: {target:<15}{'met' if met else 'MISSED'}" if target else ""
        self.say(f"{stage:<11}{label:<42}{value:>16}{verdict}" if value else label)

    def run(self, names: Sequence[str]) -> None:
        """In one worker, so that they share a server, and in a new one if that hangs or dies."""
        left = deque(names)
        while left:
            python_path = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
            # In a process group of its own, so that its servers end with it.
            with subprocess.Popen(
                [sys.executable, "-u", __file__, *sys.argv[1:], f"--inside={','.join(left)}"],
                env=os.environ | {"PYTHONPATH": python_path},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                process_group=0,
            ) as worker:
                self._workers.add(worker.pid)
                try:
                    while left and self._follow(left.popleft(), worker):
                        pass
                    self._follow_to_end(worker)
                finally:
                    kill_group(worker.pid)
                    self._workers.discard(worker.pid)

    def abort(self, number: int, _: object) -> None:
        for group in list(self._workers):
            kill_group(group)
        os._exit(128 + number)

    def _lines(self, stage: str, worker: subprocess.Popen[str]) -> Iterator[str]:
        """Logs the worker's output, and kills the worker if it is still read after the limit."""
        limit = threading.Timer(self._seconds, kill_group, [worker.pid])
        limit.start()
        try:
            for line in worker.stdout or ():
                with self._lock:
                    self._log.write(f"{time.monotonic() - self._began:5.1f} {stage}: {line}")
                yield line.rstrip()
        finally:
            limit.cancel()

    def _follow(self, stage: str, worker: subprocess.Popen[str]) -> bool:
        """Returns whether the worker goes on to the next stage."""
        began, ending = time.monotonic(), ""
        tail: deque[str] = deque(maxlen=12)
        for line in self._lines(stage, worker):
            text, marked, encoded = line.partition(MARK)
            if text:
                tail.append(f"    {text[:200]}")
            if not marked:
                continue
            if isinstance(message := json.loads(encoded), str):
                ending = message
                break
            self._note(stage, figure := Figure(*message))
            if figure.target == gpu_checks.ALL_PASS and not figure.met:
                self.say(*tail)
        seconds = time.monotonic() - began
        if ending == "finished":
            self.say(f"{stage:<11}finished after {seconds:.0f} s")
        else:
            outcome = "timed out" if seconds >= self._seconds else "failed"
            self._note(stage, Figure(f"after {seconds:.0f} s", outcome, "finished", False))
            self.say(*tail)
        return bool(ending)

    def _follow_to_end(self, worker: subprocess.Popen[str]) -> None:
        for _ in self._lines("end", worker):
            pass

    def _note(self, stage: str, figure: Figure) -> None:
        self.show(stage, figure)
        if figure.target:
            self.judged.append((stage, figure))


def kill_group(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def parse_options() -> argparse.Namespace:
    groups = (f"{name}: {' '.join(stages)}" for name, stages in GROUPS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="groups of stages:\n  " + "\n  ".join(groups),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--logs", type=Path, default=Path("logs"))
    parser.add_argument("--seconds", type=float, default=540, help="the limit for each stage")
    parser.add_argument(
        "--together", action="store_true", help=f"first runs {', '.join(SIDE_BY_SIDE)} at once"
    )
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    for module in gpu_checks, gpu_rig, gpu_profile, gpu_perplexity:
        module.add_arguments(parser)
    options = parser.parse_intermixed_args()
    usual = [name for name in STAGES if name != "perplexity" or options.perplexity_model]
    named = [stage for name in options.stages for stage in GROUPS.get(name, [name])]
    options.stages = list(dict.fromkeys(named or usual))
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"no stage is named {unknown[0]}")
    if not PROGRAMS.is_dir() and {*CHECKS, "ranks", "profile"}.intersection(options.stages):
        parser.error("run the copy in the folder that tools/gpu_kit.py packs")
    if "perplexity" in options.stages and not (options.perplexity_model and options.text):
        parser.error("the stage perplexity needs --perplexity_model and --text")
    for path in options.binary, options.baseline, options.perplexity_model, options.text:
        if path and not path.exists():
            parser.error(f"{path} is missing")
    return options


def main() -> None:
    options = parse_options()
    if options.inside:
        work(options.inside.split(","), options)
        return

    supervisor = Supervisor(options)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, supervisor.abort)
    first = [name for name in options.stages if options.together and name in SIDE_BY_SIDE]
    with ThreadPoolExecutor(len(SIDE_BY_SIDE)) as pool:
        list(pool.map(supervisor.run, ([name] for name in first)))
    supervisor.run([name for name in options.stages if name not in first])
    supervisor.say("")
    for stage, figure in supervisor.judged:
        supervisor.show(stage, figure)
    sys.exit(any(not figure.met for _, figure in supervisor.judged))


if __name__ == "__main__":
    main()
