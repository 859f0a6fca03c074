"""One batch whose answers must not depend on how it is run."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from support.api import random_tokens, scored_prompt
from support.checkpoints import edit_json
from support.parity import TOLERANCE
from support.server import Server, scratch_folder

# Admits the second and the fourth prompt below, whose outputs then outgrow it.
TIGHT_KV_BLOCKS = 8


def promised(server: Server) -> bool:
    """Only the CPU's tuned kernels give the same bits in any batch and on any layout of nodes."""
    backend: str = server.info().backend
    return backend.startswith("tuned") and "CUDA" not in backend


def as_promised(server: Server, logprobs: Sequence[float]) -> Any:
    """Equals the same bits where they are promised, and elsewhere what parity allows in float32."""
    return list(logprobs) if promised(server) else pytest.approx(list(logprobs), abs=TOLERANCE)


def batch(first: str, second: str) -> list[Any]:
    """Adapters A, B, A and the base, of unequal lengths, two greedy and two sampled."""
    return [
        scored_prompt(random_tokens(70), first, max_tokens=70),
        scored_prompt(random_tokens(45), second, max_tokens=61, temperature=0.9, seed=1, top_p=0.9),
        scored_prompt(random_tokens(1), first, max_tokens=75, temperature=1.3, seed=2),
        scored_prompt(random_tokens(33), max_tokens=98),
    ]


def alone(server: Server, requests: Sequence[Any]) -> list[Any]:
    """What `server.generate(*requests)` must return, made by one call for each prompt."""
    outputs = [server.generate(request)[0] for request in requests]
    for index, output in enumerate(outputs):
        output.index = index
    return outputs


def tight_kv_cache_bytes(server: Server) -> int:
    """A --kv_cache_bytes under which a server like this one must preempt part of `batch`.

    That server needs speculate="off", since drafts may let a sequence end before the cache is full.
    """
    info = server.info()
    return int(TIGHT_KV_BLOCKS * info.kv_cache_bytes // info.stats.kv_blocks_total)


def preemptible(model: Path) -> Path:
    """A copy whose window, if it has one, is wide enough for `batch` to outgrow a tight cache, and
    still shorter than its longest sequences."""
    copy: Path = shutil.copytree(model, scratch_folder() / "model")
    with edit_json(copy / "config.json") as config:
        if config.get("sliding_window"):
            config["sliding_window"] = 101
    return copy
