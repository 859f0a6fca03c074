"""Overloads a server for a long time, with cancels, deadlines, adapter churn and bad requests.

    ./run build
    ./run exec python bench/soak.py

Starts two servers on loopback: one to load, and an idle one that says what the answers should be.
Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import grpc
from harness import BUILT, Server, print_targets, serve, write_adapters
from soak_traffic import BROKEN, CALL_SECONDS, Traffic, admin, admin_services, pb, services

Target = tuple[str, str, str, bool]


def write_sound_and_broken_adapters(options: argparse.Namespace, folder: Path) -> list[str]:
    write_adapters(options, folder, options.num_adapters + 1, seed=0)
    *names, last = (f"synthetic-{index}" for index in range(options.num_adapters + 1))
    weights = (folder / last).rename(folder / BROKEN) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    return names


def resident_bytes(server: Server) -> int:
    status = Path(f"/proc/{server.pid}/status").read_text()
    return sum(1024 * int(size) for size in re.findall(r"VmRSS:\s*(\d+) kB", status))


async def measure_capacity(traffic: Traffic, concurrency: int, seconds: float) -> float:
    """Requests per second of a closed loop, in which every caller makes two calls or more."""
    began = time.monotonic()

    async def caller() -> None:
        await traffic.ordinary()
        while not traffic.faults:
            await traffic.ordinary()
            if time.monotonic() - began > seconds:
                break

    await asyncio.gather(*(caller() for _ in range(concurrency)))
    return traffic.counts["answered"] / (time.monotonic() - began)


async def overload(
    traffic: Traffic, server: Server, capacity: float, seconds: float
) -> list[tuple[float, int]]:
    """Returns the server's resident memory over time."""
    began = due = time.monotonic()
    memory: list[tuple[float, int]] = []
    rate = 2 * capacity
    reported = 0

    def running() -> bool:
        return time.monotonic() - began < seconds and server.process.poll() is None

    async def watch() -> None:
        nonlocal rate, reported
        while running():
            elapsed = time.monotonic() - began
            memory.append((elapsed, resident_bytes(server)))
            # Other work on the machine may have made the capacity look smaller than it is.
            if elapsed > seconds / 10:
                rate = 2 * max(capacity, traffic.counts["answered"] / elapsed)
            if elapsed // 60 > reported:
                reported += 1
                print(f"{reported:3} min  {memory[-1][1] / 1e6:.0f} MB  {traffic}", flush=True)
            await asyncio.sleep(min(1, seconds / 100))

    async def churn() -> None:
        while running():
            await traffic.change_an_adapter()
            await asyncio.sleep(traffic.random.expovariate(max(1, capacity / 10)))

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(watch())
        tasks.create_task(churn())
        while running():
            # What is cancelled, late or bad comes on top of the doubled load.
            tasks.create_task(traffic.ordinary())
            for misfit in traffic.cancelled, traffic.late, traffic.bad:
                if traffic.random.random() < 0.15:
                    tasks.create_task(misfit())
            due += traffic.random.expovariate(rate)
            await asyncio.sleep(due - time.monotonic())
    return memory


async def settled_stats(stub: Any) -> tuple[Any, bool]:
    """The engine's counters, and whether it came to hold nothing for any request."""
    deadline = time.monotonic() + 30
    while True:
        stats = (await stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=CALL_SECONDS)).stats
        held = stats.running_sequences, stats.waiting_sequences, stats.waiting_for_adapters
        idle = not any(held) and not stats.kv_blocks_used
        if idle or time.monotonic() > deadline:
            return stats, idle
        await asyncio.sleep(0.05)


def judge_refusals(options: argparse.Namespace, seconds: list[float]) -> list[Target]:
    targets = [("refused with RESOURCE_EXHAUSTED", str(len(seconds)), "some", len(seconds) > 1)]
    if len(seconds) < 2:
        return targets
    cuts = [1000 * cut for cut in statistics.quantiles(seconds, n=100, method="inclusive")]
    print(f"refusals: p50 {cuts[49]:.1f}, p99 {cuts[98]:.1f}, max {1000 * max(seconds):.1f} ms")
    if not options.untimed:
        limit = options.max_refusal_ms
        targets += [
            ("refusals, p99", f"{cuts[98]:.1f} ms", f"under {limit:g} ms", cuts[98] < limit)
        ]
    return targets


def judge_memory(options: argparse.Namespace, memory: list[tuple[float, int]]) -> list[Target]:
    half = 30 * options.minutes
    late = [sample for sample in memory if sample[0] >= half]
    if len(late) < 2:
        return [] if options.untimed else [("memory growth, second half", "unknown", "flat", False)]
    times, sizes = zip(*late, strict=True)
    # A fitted line, since adapters that come and go make single readings jump.
    growth = statistics.linear_regression(times, sizes).slope * half
    mean = statistics.fmean(sizes)
    print(
        f"memory, second half: mean {mean / 1e6:.1f}, {min(sizes) / 1e6:.1f} to"
        f" {max(sizes) / 1e6:.1f}, growth {growth / 1e6:+.1f} MB"
    )
    share = growth / mean
    target = ("memory growth, second half", f"{share:+.1%}", "under 2%", share < 0.02)
    return [] if options.untimed else [target]


def stop(server: Server) -> Target:
    crashed = server.process.poll() is not None
    server.process.terminate()
    code = server.process.wait(CALL_SECONDS)
    if crashed or code:
        print("The server's log ends:", *server.log.read_text().splitlines()[-30:], sep="\n")
    return "server's exit code", str(code), "0, when told", not crashed and code == 0


async def load(options: argparse.Namespace, server: Server, traffic: Traffic) -> list[Target]:
    seconds = 60 * options.minutes
    capacity = await measure_capacity(traffic, options.queue, min(30, seconds / 10))
    print(f"capacity: {capacity:.1f} requests/s", flush=True)
    if not capacity:
        return [("capacity", "0", "some", False)]
    traffic.forget_counts()
    memory = await overload(traffic, server, capacity, seconds)
    counts = traffic.counts
    print(f"offered {counts['sent'] / seconds:.1f} ordinary requests/s; {traffic}")
    if server.process.poll() is not None:
        return []
    stats, idle = await settled_stats(traffic.stub)
    print(f"preemptions {stats.preemptions}, cached tokens {stats.cached_tokens}")
    counts["evictions"] = stats.adapter_evictions
    # A soak in which one of these never happened has not tested it.
    events = "cancelled", "late", "bad", "loads", "replacements", "unloads", "evictions"
    return [
        *((name, str(counts[name]), "some", counts[name] > 0) for name in events),
        *judge_refusals(options, traffic.refusal_seconds),
        *judge_memory(options, memory),
        ("held after the last call", "nothing" if idle else "some", "nothing", idle),
    ]


async def soak(options: argparse.Namespace, folder: Path) -> bool:
    names = write_sound_and_broken_adapters(options, folder)
    more = {"random_weights": "true"} if options.random_weights else {}
    with serve(options, folder, prefix_cache="false", **more) as idle:
        async with idle.channel(grpc.aio) as idle_channel:
            reference = services.InferenceStub(idle_channel)
            info = await reference.GetModelInfo(pb.GetModelInfoRequest(), timeout=CALL_SECONDS)
            digests = {}
            for name in names:
                request = admin.LoadAdapterRequest(adapter_id=name)
                loaded = await admin_services.AdaptersStub(idle_channel).LoadAdapter(request)
                digests[name] = loaded.adapter.digest
            limits = {
                "adapter_cache_bytes": options.room * loaded.adapter.bytes,
                "max_queued_prompts": options.queue,
            }
            with serve(options, folder, **limits, **more) as server:
                async with server.channel(grpc.aio) as channel:
                    traffic = Traffic(channel, info, digests, options.samples, options.seed)
                    targets = await load(options, server, traffic)
                targets.append(stop(server))
            wrong = await traffic.count_wrong_samples(reference)
    for fault, count in traffic.faults.most_common(20):
        print(f"{count} times: {fault}")
    sampled, faults = len(traffic.samples), traffic.faults.total()
    return print_targets(
        [
            *targets,
            ("wrong among sampled answers", f"{wrong} of {sampled}", "0", wrong == 0 < sampled),
            ("unexpected outcomes", str(faults), "0", faults == 0),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random_weights", action="store_true")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--kv_cache_bytes", default="32MiB", help="small, so that it preempts")
    parser.add_argument("--queue", type=int, default=32, help="the server's --max_queued_prompts")
    parser.add_argument("--num_adapters", type=int, default=16)
    parser.add_argument("--room", type=int, default=10, help="adapters that fit in memory")
    parser.add_argument("--samples", type=int, default=100, help="answers to compare")
    parser.add_argument("--max_refusal_ms", type=float, default=250)
    parser.add_argument(
        "--untimed", action="store_true", help="judge neither refusals' latency nor memory"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--binary", type=Path, default=BUILT / "loraplex")
    options = parser.parse_args()
    if not (options.minutes > 0 and 2 <= options.room < options.num_adapters):
        parser.error("--minutes must be above 0, and --room from 2 to under --num_adapters")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if asyncio.run(soak(options, Path(folder))) else 1)


if __name__ == "__main__":
    main()
