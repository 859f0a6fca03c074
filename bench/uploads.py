"""Measures how soon a pushed example adapter answers on loopback, and checks the target.

    ./run build
    ./run exec python bench/uploads.py

The time runs from the start of a push to the first token that the new version gives. The server has
an --upload_dir, so it includes the wait for the disk. Exits with 1 if the target is missed.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
from harness import (
    BUILT,
    GENERATING_EXAMPLES,
    ROOT,
    Samples,
    Server,
    output_of,
    print_targets,
    record,
    serve,
)

sys.path.append(str(ROOT / "proto"))
messages, services = grpc.protos_and_services("loraplex/v1/adapters.proto")
inference, inference_services = grpc.protos_and_services("loraplex/v1/inference.proto")

EXAMPLES = ROOT / "examples" / "adapters"
QUESTION = "<|im_start|>user\nWhat is the sea?<|im_end|>\n<|im_start|>assistant\n"
ADAPTER = "pushed"
PIECE_BYTES = 256 << 10
TARGET_MILLISECONDS = 250


def stream_of(folder: Path) -> Iterator[Any]:
    yield messages.UploadAdapterRequest(header={"adapter_id": ADAPTER})
    for path in folder.iterdir():
        yield messages.UploadAdapterRequest(file_name=path.name)
        with path.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                yield messages.UploadAdapterRequest(data=piece)
    yield messages.UploadAdapterRequest(last=True)


def push_by_grpc(server: Server, channel: Any, folder: Path) -> str:
    return str(services.AdaptersStub(channel).UploadAdapter(stream_of(folder)).adapter.digest)


def push_by_command(server: Server, channel: Any, folder: Path) -> str:
    address = f"--grpc_address={server.address}"
    answer = output_of(server.binary, "adapters", "push", folder, ADAPTER, address, "--json")
    return str(json.loads(answer)["digest"])


def first_token(channel: Any, adapter: str) -> str:
    """Returns the digest of the version that gave it."""
    prompt = {"text": QUESTION, "adapter_id": adapter, "sampling": {"max_tokens": 1}}
    request = inference.GenerateRequest(prompts=[prompt])
    return str(
        inference_services.InferenceStub(channel).Generate(request).outputs[0].adapter_digest
    )


def measure(options: argparse.Namespace, server: Server, channel: Any) -> Samples:
    samples: Samples = defaultdict(list)
    folders = itertools.cycle(EXAMPLES / name for name in GENERATING_EXAMPLES)
    first_token(channel, "")
    for _ in range(options.rounds):
        figures = {}
        for name, push in ("grpc", push_by_grpc), ("command", push_by_command):
            began = time.monotonic()
            digest = push(server, channel, next(folders))
            figures[f"{name}_acknowledged"] = 1000 * (time.monotonic() - began)
            if first_token(channel, ADAPTER) != digest:
                sys.exit("Another version answered than the one that was pushed.")
            figures[name] = 1000 * (time.monotonic() - began)
        began = time.monotonic()
        output_of(server.binary, "--version")
        record(samples, **figures, command_start=1000 * (time.monotonic() - began))
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=BUILT / "loraplex")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--kv_cache_bytes", default="256MiB")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--disk", type=Path, help="a folder on the disk to use; default: $TMPDIR")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=options.disk) as upload_dir,
        # With the cache, a version that was pushed before would have less to compute.
        serve(options, EXAMPLES, upload_dir=upload_dir, prefix_cache="false") as server,
        server.channel(grpc) as channel,
    ):
        samples = measure(options, server, channel)

    targets = []
    for name, label in ("grpc", "UploadAdapter"), ("command", "loraplex adapters push"):
        median = statistics.median(samples[name])
        acknowledged = statistics.median(samples[f"{name}_acknowledged"])
        print(
            f"{label}: acknowledged in {acknowledged:.0f} ms, slowest {max(samples[name]):.0f} ms"
        )
        limit = f"<= {TARGET_MILLISECONDS} ms"
        targets.append(
            (f"{label}, median", f"{median:.0f} ms", limit, median <= TARGET_MILLISECONDS)
        )
    start = statistics.median(samples["command_start"])
    print(f"The command's times include its own start, and `--version` takes {start:.0f} ms.")
    sys.exit(0 if print_targets(targets) else 1)


if __name__ == "__main__":
    main()
