"""The wire contract, compiled from proto/ on import as any client would compile it."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
import pytest

ROOT = Path(__file__).resolve().parents[2]

sys.path.append(str(ROOT / "proto"))
pb, services = grpc.protos_and_services("loraplex/v1/inference.proto")
adapters_pb, adapters_services = grpc.protos_and_services("loraplex/v1/adapters.proto")


def prompt(content: str | Sequence[int], adapter: str = "", **sampling: Any) -> Any:
    """A Prompt of text or token ids: six greedy tokens, unless `sampling` says otherwise."""
    defaults = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": True}
    field = "text" if isinstance(content, str) else "token_ids"
    return pb.Prompt(
        adapter_id=adapter, sampling=pb.Sampling(**defaults | sampling), **{field: content}
    )


def scored_prompt(content: str | Sequence[int], adapter: str = "", **sampling: Any) -> Any:
    """A Prompt that asks for every kind of log-probability."""
    return prompt(content, adapter, **{"prompt_logprobs": True, "top_logprobs": 3} | sampling)


def random_tokens(count: int, seed: int = 0) -> list[int]:
    """Ids that every test vocabulary holds."""
    return random.Random(f"{count} {seed}").choices(range(256), k=count)


@contextmanager
def fails_with(code: grpc.StatusCode, *phrases: str) -> Iterator[None]:
    """Expects a call to end with `code` and a message that holds every phrase, in any case."""
    with pytest.raises(grpc.RpcError) as caught:
        yield
    message = caught.value.details()
    assert caught.value.code() == code, message
    for phrase in phrases:
        assert phrase.lower() in message.lower()
