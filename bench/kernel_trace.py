"""Reads what tracer/kernel_tracer.cc writes, and says where the time of a step goes."""

import functools
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

LAST_OF_STEP = "SampleKernel"
TRANSFERS = ("memcpy", "memset")
NAME_WIDTH = 60
FLUSH_SECONDS = 10


class Record(NamedTuple):
    """A kernel or a transfer, whose grid is its bytes. Times are in nanoseconds."""

    start: int
    end: int
    stream: int
    grid: str
    block: str
    name: str


Step = Sequence[Record]


@functools.cache
def short_name(name: str) -> str:
    """Without namespaces, parameters and the RunKernel that all of ours go through."""
    name = re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", name)
    name = re.sub(r"\(\w+\)(?=-?\d)", "", name)
    depth = 0
    for index, letter in enumerate(name):
        depth += (letter == "<") - (letter == ">")
        if letter == "(" and depth == 0:
            name = name[:index]
            break
    return re.sub(r"^RunKernel<(.*)>$", r"\1", name.replace(", ", ",").replace(" >", ">"))


def parse(lines: Iterable[str]) -> list[Record]:
    """In the order of their starts. Work that had not ended has a time of 0, and is left out."""
    records = []
    for line in lines:
        start, end, stream, *sizes, name = line.rstrip("\n").split("\t")
        grid, block = (re.sub(r"(,1)+$", "", size) for size in sizes)
        records.append(Record(int(start), int(end), int(stream), grid, block, short_name(name)))
    return sorted(record for record in records if record.start and record.end)


class LiveTrace:
    """The file of a process that is still running, but whose GPU is idle."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._read_bytes = 0

    def skip(self) -> None:
        """Passes over all work so far."""
        request = Path(f"{self.path}.flush")
        request.touch()
        deadline = time.monotonic() + FLUSH_SECONDS
        while request.exists():
            if not self.path.exists() or time.monotonic() > deadline:
                raise RuntimeError("The tracer does not answer: see the server's log.")
            time.sleep(0.005)
        self._read_bytes = self.path.stat().st_size

    def take(self) -> list[Record]:
        """The work since the last call of either method."""
        first = self._read_bytes
        self.skip()
        with self.path.open("rb") as file:
            file.seek(first)
            return parse(file.read(self._read_bytes - first).decode().split("\n")[:-1])


def split_steps(records: Iterable[Record]) -> list[Step]:
    """A chunk of a prompt that samples nothing counts as part of the next step."""
    steps: list[list[Record]] = [[]]
    for record in records:
        steps[-1].append(record)
        if LAST_OF_STEP in record.name:
            steps.append([])
    return list(steps[:-1])


def times_alone(step: Step) -> tuple[Counter[str], int]:
    """For how long each name was all that ran, and for how long nothing ran."""
    edges = [(r.start, 1, r.name) for r in step] + [(r.end, -1, r.name) for r in step]
    alone: Counter[str] = Counter()
    running: Counter[str] = Counter()
    idle, before = 0, step[0].start
    for moment, change, name in sorted(edges):
        if not running:
            idle += moment - before
        elif len(running) == 1:
            alone[next(iter(running))] += moment - before
        running[name] += change
        if not running[name]:
            del running[name]
        before = moment
    return alone, idle


def summary(steps: Sequence[Step], most: int = 12) -> list[str]:
    """A table of the names that take longest, as means over steps that follow each other."""
    # What comes before the first kernel is the last step's download, perhaps long ago.
    records = [record for step in steps for record in step]
    first = next(i for i, record in enumerate(records) if not record.name.startswith(TRANSFERS))
    records = records[first:]
    durations = defaultdict(list)
    for record in records:
        durations[record.name].append(record.end - record.start)
    alone, idle = times_alone(records)
    span = max(record.end for record in records) - records[0].start
    scale = 1000 * len(steps)

    def row(label: str, names: Sequence[str]) -> str:
        times = [duration for name in names for duration in durations[name]]
        return (
            f"{sum(times) / scale:8.0f}{sum(alone[name] for name in names) / scale:8.0f}"
            f"{len(times) / len(steps):6.0f}{sum(times) / len(times) / 1000:8.1f}  "
            f"{label[:NAME_WIDTH]}"
        )

    ranked = sorted(durations, key=lambda name: -sum(durations[name]))
    return [
        f"{span / scale:.0f} us a step, of which {idle / scale:.0f} idle",
        "      us   alone calls    each",
        *(row(name, [name]) for name in ranked[:most]),
        *([row(f"{len(ranked) - most} others", ranked[most:])] if ranked[most:] else []),
    ]


def middle_layer(step: Step, layers: int) -> Step:
    """From a kernel that runs once a layer to its next run. Of several chunks, in the last."""
    counts = Counter(record.name for record in step if not record.name.startswith(TRANSFERS))
    repeated = [name for name, count in counts.items() if count >= max(layers, 2)]
    if not repeated:
        return step
    mark = min(repeated, key=lambda name: (counts[name] % layers != 0, counts[name]))
    places = [index for index, record in enumerate(step) if record.name == mark]
    after = len(places) - max(layers // 2, 1)
    return step[places[after - 1] : places[after]]


def timeline(records: Step, most: int = 32) -> list[str]:
    """In microseconds from the first one's start."""
    return [
        "   start      us stream        grid block",
        *(
            f"{(r.start - records[0].start) / 1000:8.1f}{(r.end - r.start) / 1000:8.1f}"
            f"{r.stream:7}{r.grid:>12}{r.block:>6}  {r.name[:NAME_WIDTH]}"
            for r in records[:most]
        ),
        *([f"and {len(records) - most} more"] if records[most:] else []),
    ]
