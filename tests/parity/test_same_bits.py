"""On the tuned back end, nothing but the request decides any bit of its answer."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import same_bits
from support.api import prompt, random_tokens
from support.dense_models import dense_case
from support.server import serve

BATCH = same_bits.batch("everything", "projections")


@pytest.fixture(
    scope="module",
    params=[("llama_biased", "float32"), ("mistral", "bfloat16"), ("llama_aligned", "bfloat16")],
    ids="-".join,
)
def start(request):
    model, dtype = request.param
    case = dense_case(model)
    return functools.partial(
        serve, same_bits.preemptible(case.model), adapter_dir=case.adapter_dir, dtype=dtype
    )


@pytest.fixture(scope="module")
def server(start):
    with start(threads=1) as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    return same_bits.alone(server, BATCH)


def test_in_a_batch(server, expected):
    assert server.generate(*BATCH) == expected
    assert server.stats().max_step_sequences >= len(BATCH)


def test_in_a_crowd(server, expected):
    """With enough neighbours of one adapter for decode rows to form a long segment."""
    crowd = [prompt(random_tokens(2, seed), "everything", max_tokens=20) for seed in range(37)]
    assert server.generate(*BATCH, *crowd)[: len(BATCH)] == expected


def test_in_concurrent_calls(server, expected):
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: same_bits.alone(server, BATCH), range(8)))
    assert answers == [expected] * 8


def test_output_scored_as_a_prompt(server, expected):
    request, output = BATCH[0], expected[0]
    tokens = [*request.token_ids, *output.token_ids]
    (scored,) = server.generate(prompt(tokens, request.adapter_id, prompt_logprobs=True))
    assert scored.prompt_logprobs == [*output.prompt_logprobs, *output.logprobs]


@pytest.mark.parametrize(("budget", "threads"), [(1, 1), (7, 2), (50, 3)])
def test_across_step_budgets_and_thread_counts(start, expected, budget, threads):
    with start(max_step_tokens=budget, threads=threads) as other:
        assert other.generate(*BATCH) == expected
        assert other.stats().max_step_tokens == budget


def test_across_a_preemption(start, server, expected):
    tight = same_bits.tight_kv_cache_bytes(server)
    with start(kv_cache_bytes=tight, max_step_tokens=60, speculate="off") as other:
        assert other.generate(*BATCH) == expected
        assert other.stats().preemptions > 0
