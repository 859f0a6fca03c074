"""Synthetic adapters for gpu.py. They are written in the background, and kept for later runs."""

import argparse
import hashlib
import json
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from floors import BYTES_PER_VALUE
from harness import write_adapters


class Adapters(NamedTuple):
    model: Path
    number: int
    rank: int

    @property
    def prefix(self) -> str:
        return f"rank{self.rank}-"

    @property
    def bytes(self) -> int:
        """Of all of them, with a pair on each projection of attention and the MLP or experts."""
        config = json.loads((self.model / "config.json").read_text())
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        head_dim = config.get("head_dim") or hidden // heads
        attention = 4 * hidden + 2 * head_dim * (heads + config["num_key_value_heads"])
        inner = config.get("moe_intermediate_size") or config["intermediate_size"]
        experts = config.get("num_experts") or config.get("num_local_experts") or 1
        widths: int = config["num_hidden_layers"] * (attention + 3 * experts * (hidden + inner))
        return self.number * self.rank * widths * BYTES_PER_VALUE


class AdapterStore:
    def __init__(self, root: Path, binary: Path, wanted: Iterable[Adapters]) -> None:
        self._root, self._binary = root, binary
        largest = {(each.model, each.rank): each for each in sorted(wanted) if each.number}
        pool = ThreadPoolExecutor()
        self._writers = [pool.submit(self._write, each) for each in largest.values()]
        pool.shutdown(wait=False)

    def folder(self, model: Path) -> Path:
        digest = hashlib.sha256((model / "config.json").read_bytes()).hexdigest()
        folder = self._root / f"adapters-{digest[:12]}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def wait(self) -> None:
        """For all of them, since a writer would disturb any timing."""
        for writer in self._writers:
            writer.result()

    def _write(self, adapters: Adapters) -> None:
        folder = self.folder(adapters.model)
        places = (folder / f"{adapters.prefix}{index}" for index in range(adapters.number))
        if not (missing := [place for place in places if not place.exists()]):
            return
        # A run that is cut off must leave no half of an adapter for the next.
        drafts = folder.with_name(f"{folder.name}-{adapters.prefix}drafts")
        shutil.rmtree(drafts, ignore_errors=True)
        options = argparse.Namespace(binary=self._binary, model=adapters.model)
        write_adapters(options, drafts, len(missing), adapter_rank=adapters.rank)
        for draft, place in zip(list(drafts.iterdir()), missing, strict=True):
            draft.rename(place)
        drafts.rmdir()
