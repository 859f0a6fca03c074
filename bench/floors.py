"""The least time that a dense model's steps can take on a machine, in 16 bits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

BYTES_PER_VALUE = 2


@dataclass
class Ceilings:
    bytes_per_second: float
    flops: float

    @classmethod
    def reported(cls, figures: Mapping[str, float]) -> Self:
        """From what kernels/ceilings prints."""
        return cls(figures["read_bytes_per_second"], figures["gemm_flops"])


class DenseShape:
    """Counts of values, from a config.json."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
        queries = head_dim * config["num_attention_heads"]
        keys = head_dim * config["num_key_value_heads"]
        self.mlp: int = 3 * hidden * config["intermediate_size"]
        self.layers: int = layers * (2 * hidden * (queries + keys) + self.mlp)
        self.head: int = hidden * config["vocab_size"]
        self.kv_per_token: int = 2 * layers * keys
        self.attention_per_key: int = 2 * layers * queries

    @property
    def weight_bytes(self) -> int:
        """What a decode step reads."""
        return BYTES_PER_VALUE * (self.layers + self.head)

    def decode_floor(
        self, rows: int, context: float, limits: Ceilings, adapter_bytes: float = 0
    ) -> float:
        """In seconds. Each row has an adapter of its own, of `adapter_bytes`."""
        of_row = BYTES_PER_VALUE * self.kv_per_token * context + adapter_bytes
        values = (self.weight_bytes + adapter_bytes) / BYTES_PER_VALUE
        operations = 2 * rows * (values + self.attention_per_key * context)
        return max(
            (self.weight_bytes + rows * of_row) / limits.bytes_per_second, operations / limits.flops
        )

    def prefill_flops(self, tokens: int, adapter_bytes: float = 0) -> float:
        """Of one prompt's GEMMs. The last MLP and the head run on one row."""
        of_token = self.layers - self.mlp + adapter_bytes / BYTES_PER_VALUE
        return 2 * (tokens * of_token + self.mlp + self.head)

    def workload_floor(
        self, rows: int, prompt: int, output: int, limits: Ceilings, adapter_bytes: float = 0
    ) -> float:
        """In seconds, for all prompts and then all decode steps."""
        step = self.decode_floor(rows, prompt + output / 2, limits, adapter_bytes)
        prefill = self.prefill_flops(prompt, adapter_bytes) + self.attention_per_key * prompt**2
        return rows * prefill / limits.flops + (output - 1) * step
