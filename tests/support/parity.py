"""Compares a server's answers with the oracle's, and with its own under other conditions."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from support.api import random_tokens, scored_prompt
from support.checkpoints import save_adapter
from support.oracle import Oracle
from support.server import Server, scratch_folder

TOLERANCE = 1e-3
# How far an adapter must move the mean log-probability, so that ignoring it cannot pass.
LEAST_EFFECT = 50 * TOLERANCE
HALF_PRECISION_ALLOWANCE = 1.5


@dataclass
class Case:
    """A checkpoint and its adapters."""

    model: Path
    adapter_dir: Path = field(default_factory=scratch_folder)
    adapters: list[str] = field(default_factory=list)
    # For an adapter that this PEFT cannot read: one that it can, with the same meaning.
    twins: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def oracle(self) -> Oracle:
        return Oracle(self.model, self.adapter_dir)

    def add(self, name: str, **options: Any) -> Path:
        self.adapters.append(name)
        return save_adapter(self.model, self.adapter_dir / name, **options)

    def mixed_batch(self) -> list[Any]:
        """A prompt for the base and each adapter, of unequal lengths past two KV blocks."""
        return [
            scored_prompt(random_tokens(66 + 3 * (i % 11)), name)
            for i, name in enumerate(["", *self.adapters])
        ]


def assert_close(actual: Sequence[float], expected: torch.Tensor, what: str) -> None:
    torch.testing.assert_close(
        torch.tensor(actual), expected, atol=TOLERANCE, rtol=0, msg=lambda text: f"{what}: {text}"
    )


def assert_numbers_match(case: Case, name: str, request: Any, output: Any) -> None:
    """Checks every number in the answer to a `scored_prompt` of token ids."""
    twin = case.twins.get(name, name)
    tokens = [*request.token_ids, *output.token_ids]
    first = len(request.token_ids) - 1
    scores = case.oracle.scores(tokens, twin)
    assert_close(output.prompt_logprobs, scores[:first], f"prompt_logprobs of {name!r}")
    assert_close(output.logprobs, scores[first:], f"logprobs of {name!r}")
    rows = case.oracle.logprobs(tokens, twin)[first:-1]
    for row, token, top in zip(rows, output.token_ids, output.top_logprobs, strict=True):
        best = row.topk(request.sampling.top_logprobs).values
        assert_close(top.logprobs, best, f"top_logprobs of {name!r}")
        assert_close(top.logprobs, row[list(top.token_ids)], f"top token ids of {name!r}")
        assert request.sampling.temperature > 0 or token == top.token_ids[0]


def assert_output_matches(case: Case, request: Any, output: Any) -> None:
    """Also checks that the request's adapter matters."""
    name = request.adapter_id
    assert_numbers_match(case, name, request, output)
    if name:
        tokens = [*request.token_ids, *output.token_ids]
        scores = case.oracle.scores(tokens, case.twins.get(name, name))
        assert (scores - case.oracle.scores(tokens)).abs().mean() > LEAST_EFFECT, name


def assert_parity(server: Server, case: Case) -> None:
    """Sends the base and all adapters in one call."""
    requests = case.mixed_batch()
    for request, output in zip(requests, server.generate(*requests), strict=True):
        assert len(output.token_ids) == request.sampling.max_tokens
        assert_output_matches(case, request, output)
    assert server.stats().max_step_adapters == len(case.adapters)


def assert_half_precision(server: Server, case: Case, requests: Sequence[Any]) -> None:
    """The mean error against float32 must be near transformers' own in the server's dtype."""
    half = Oracle(case.model, case.adapter_dir, getattr(torch, server.info().dtype))
    ours, theirs = [], []
    for request, output in zip(requests, server.generate(*requests), strict=True):
        tokens = [*request.token_ids, *output.token_ids]
        twin = case.twins.get(request.adapter_id, request.adapter_id)
        exact = case.oracle.scores(tokens, twin)
        ours.append(torch.tensor([*output.prompt_logprobs, *output.logprobs]) - exact)
        theirs.append(half.scores(tokens, twin) - exact)
    error, their_error = (torch.cat(errors).abs().mean().item() for errors in (ours, theirs))
    print(f"mean error {error:.5f}, transformers' {their_error:.5f}")
    assert error <= HALF_PRECISION_ALLOWANCE * their_error
