"""Measures what a schema costs on the workload cpu-16, and checks the targets.

    ./run build
    ./run exec python bench/structured.py

Rounds with and without a schema alternate on one server, and each figure is the median over the
pairs. Exits with 1 if a target is missed.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from harness import BUILT, ROOT, Samples, print_targets, record, serve, write_adapters

sys.path.append(str(ROOT / "proto"))
messages, services = grpc.protos_and_services("loraplex/v1/inference.proto")

CONCURRENCY, PROMPT_TOKENS, OUTPUT_TOKENS = 16, 128, 64
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0},
        "role": {"enum": ["admin", "user"]},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "role", "tags"],
}
# No answer of OUTPUT_TOKENS completes it, so both kinds of round make the same number of tokens.
SCHEMA = json.dumps({"type": "array", "items": PERSON, "minItems": 8})


class Client:
    def __init__(self, stub: Any) -> None:
        self.stub = stub
        self.vocabulary = stub.GetModelInfo(messages.GetModelInfoRequest()).vocab_size
        self.prompts = itertools.count()

    def ask(self, constrained: bool, prompt_tokens: int, output_tokens: int) -> float:
        """Sends a prompt that no other resembles, and returns the seconds that its answer took."""
        number = next(self.prompts)
        prompt = messages.Prompt(
            token_ids=random.Random(number).choices(range(self.vocabulary), k=prompt_tokens),
            adapter_id=f"synthetic-{number % CONCURRENCY}",
            sampling={"max_tokens": output_tokens, "temperature": 0, "ignore_eos": True},
            constraint={"json_schema": SCHEMA} if constrained else None,
        )
        request = messages.GenerateRequest(prompts=[prompt])
        began = time.perf_counter()
        (output,) = self.stub.Generate(request).outputs
        seconds = time.perf_counter() - began
        if len(output.token_ids) != output_tokens:
            sys.exit(f"An answer ended after {len(output.token_ids)} tokens.")
        return seconds

    def rate(self, constrained: bool, requests: int) -> float:
        began = time.perf_counter()
        with ThreadPoolExecutor(CONCURRENCY) as pool:
            list(
                pool.map(
                    lambda _: self.ask(constrained, PROMPT_TOKENS, OUTPUT_TOKENS), range(requests)
                )
            )
        return requests * OUTPUT_TOKENS / (time.perf_counter() - began)


def either_order(pair: int) -> list[bool]:
    return [pair % 2 == 0, pair % 2 == 1]


def measure(options: argparse.Namespace, client: Client) -> bool:
    for _ in range(CONCURRENCY):
        client.ask(False, 1, 1)
    print(f"first use of the schema: {1000 * client.ask(True, 1, 1):.0f} ms")
    samples: Samples = defaultdict(list)
    for pair in range(options.rounds):
        rates = {kind: client.rate(kind, options.requests) for kind in either_order(pair)}
        record(samples, free=rates[False], schema=rates[True], ratio=rates[True] / rates[False])
    # A short prompt leaves the first mask the least time to hide in, and varies least.
    delays = []
    for pair in range(options.first_token_pairs):
        seconds = {kind: client.ask(kind, 1, 1) for kind in either_order(pair)}
        delays.append(1000 * (seconds[True] - seconds[False]))
    ratio, delay = statistics.median(samples["ratio"]), statistics.median(delays)
    return print_targets(
        [
            ("rate with a schema", f"{ratio:.1%}", "at least 95%", ratio >= 0.95),
            ("added to the first token", f"{delay:.2f} ms", "under 1 ms", delay < 1),
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--binary", type=Path, default=BUILT / "loraplex")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--kv_cache_bytes", default="512MiB")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--requests", type=int, default=2 * CONCURRENCY, help="in each round")
    parser.add_argument("--first_token_pairs", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        adapters = write_adapters(options, Path(folder), CONCURRENCY)
        with serve(options, adapters) as server, server.channel(grpc) as channel:
            return 0 if measure(options, Client(services.InferenceStub(channel))) else 1


if __name__ == "__main__":
    sys.exit(main())
