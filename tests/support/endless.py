"""Requests that run until they are cancelled, for tests of what happens meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from support.api import prompt, random_tokens
from support.server import Server, wait_until

# A max_position_embeddings that even a tiny model needs minutes to fill.
LONG_CONTEXT = 65536


def endless_prompt(adapter: str = "", max_tokens: int = 0) -> Any:
    return prompt(random_tokens(9), adapter, max_tokens=max_tokens, temperature=1, seed=3)


def wait_until_idle(server: Server) -> None:
    def idle() -> bool:
        stats = server.stats()
        return not (stats.running_sequences or stats.waiting_sequences or stats.kv_blocks_used)

    wait_until(idle, seconds=10)


@contextmanager
def bystander(server: Server, adapter: str = "") -> Iterator[None]:
    """Streams throughout the block, and must get the bits that it gets on an idle server."""
    steps_before = server.stats().steps
    stream = server.stream(endless_prompt(adapter))
    try:
        logprobs = list(next(stream).outputs[0].logprobs)
        yield
        steps = server.stats().steps - steps_before
        while len(logprobs) <= steps:
            logprobs += next(stream).outputs[0].logprobs
    finally:
        stream.cancel()
    wait_until_idle(server)
    assert server.generate(endless_prompt(adapter, len(logprobs)))[0].logprobs == logprobs
