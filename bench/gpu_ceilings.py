"""Prints a GPU's memory bandwidth and bfloat16 GEMM rate as JSON. Its argument is a matrix's size.

A program of its own, so that PyTorch's share of the GPU's memory goes back before a server starts.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CALLS = 10


def seconds_for(work: Callable[[], object]) -> float:
    """For one call, with the device's queue kept full."""
    wait = torch.get_device_module(DEVICE).synchronize
    times = []
    for _ in range(7):
        wait()
        began = time.perf_counter()
        for _ in range(CALLS):
            work()
        wait()
        times.append((time.perf_counter() - began) / CALLS)
    return statistics.median(times)


def main() -> None:
    size = int(sys.argv[1])
    source = torch.randn(16, size, size, dtype=torch.bfloat16, device=DEVICE)
    target = torch.empty_like(source)
    copy = seconds_for(lambda: target.copy_(source))
    product = seconds_for(lambda: torch.mm(source[0], source[1].T, out=target[0]))
    found = {
        "card": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "",
        # Bytes read and bytes written both count.
        "bytes_per_second": 2 * source.nbytes / copy,
        "flops": 2 * size**3 / product,
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
