"""Snapshots give a recurrent model the bits of a cold server, and no state outlives its owner."""

import re
import shutil

import pytest
from support import same_bits
from support.api import pb, prompt, random_tokens
from support.checkpoints import save_byte_tokenizer
from support.cluster import serve_ranks
from support.family_models import family_case
from support.server import refusal, scratch_folder, serve

BLOCK = 32


@pytest.fixture(scope="module")
def case():
    return family_case("qwen3_5")


@pytest.fixture(scope="module")
def model(case):
    folder = shutil.copytree(case.model, scratch_folder() / "model")
    save_byte_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def cold(case, model):
    with serve(model, adapter_dir=case.adapter_dir, threads=1, prefix_cache=False) as server:
        yield server


@pytest.fixture(scope="module")
def server(case, model):
    with serve(model, adapter_dir=case.adapter_dir, threads=1, max_step_tokens=50) as server:
        yield server


def cached_tokens(server, reference, request):
    """Also checks the answer against that of a server that has no part of the prompt."""
    (output,), (expected,) = server.generate(request), reference.generate(request)
    assert expected.usage.cached_tokens == 0
    assert output.token_ids == expected.token_ids
    assert list(output.logprobs) == same_bits.as_promised(server, expected.logprobs)
    return output.usage.cached_tokens


def hits_of_each_kind_of_snapshot(server, reference):
    def hit(tokens):
        return cached_tokens(server, reference, prompt(tokens, "everything"))

    text = random_tokens(7 * BLOCK + 9, seed=1)
    assert hit(text) == 0
    assert hit(text) == 7 * BLOCK
    # The first prompt left snapshots one and two blocks before its last.
    assert hit(text[: 5 * BLOCK + 20] + random_tokens(9, seed=2)) == 5 * BLOCK
    # It left none here, so the first to part from it writes one.
    for seed, cached in [(3, 0), (4, 3 * BLOCK)]:
        assert hit(text[: 3 * BLOCK + 1] + random_tokens(2 * BLOCK, seed)) == cached

    question = random_tokens(9, seed=5)
    (answer,) = server.generate(prompt(question, "everything", max_tokens=3 * BLOCK))
    assert hit([*question, *answer.token_ids, 1, 2]) == 3 * BLOCK


def test_snapshots_of_prompts_and_answers(server, cold):
    hits_of_each_kind_of_snapshot(server, cold)


def test_snapshots_on_ranks_in_two_processes(case):
    flags = {"adapter_dir": case.adapter_dir, "threads": 1}
    with (
        serve_ranks(case.model, 2, prefix_cache=False, **flags) as cold,
        serve_ranks(case.model, 2, nodes=2, max_step_tokens=50, **flags) as server,
    ):
        hits_of_each_kind_of_snapshot(server, cold)


def test_twins_that_share_a_snapshot_go_their_own_ways(server, cold):
    text = random_tokens(2 * BLOCK + 1, seed=6)
    twins = [prompt(text, "projections", max_tokens=40, temperature=1, seed=i) for i in range(6)]
    outputs = server.generate(*twins)
    assert outputs[-1].usage.cached_tokens == 2 * BLOCK
    assert len({tuple(output.token_ids) for output in outputs}) == len(twins)
    for output, expected in zip(outputs, same_bits.alone(cold, twins), strict=True):
        assert list(output.logprobs) == same_bits.as_promised(server, expected.logprobs)


def test_no_state_survives_into_a_replaced_adapter(server, cold):
    text = random_tokens(2 * BLOCK + 5, seed=7)
    answers = []
    for name in ["projections", "everything"]:
        server.load("swapped", path=name, replace=True)
        (expected,) = cold.generate(prompt(text, name))
        for cached in [0, 2 * BLOCK]:
            (output,) = server.generate(prompt(text, "swapped"))
            assert output.usage.cached_tokens == cached
            assert list(output.logprobs) == same_bits.as_promised(server, expected.logprobs)
        answers.append(list(expected.logprobs))
    assert answers[0] != answers[1]


def test_the_smallest_cache_passes_one_state_from_sequence_to_sequence(case, model, cold):
    info = cold.info()
    block_bytes = info.kv_cache_bytes // info.stats.kv_blocks_total
    message = refusal(model, kv_cache_bytes=block_bytes)
    assert "--kv_cache_bytes" in message
    least_bytes = int(re.findall(r"needs (\d+)", message)[-1])
    flags = {"adapter_dir": case.adapter_dir, "threads": 1, "kv_cache_bytes": least_bytes}
    requests = [
        prompt(random_tokens(length, seed=length), adapter, max_tokens=BLOCK - length)
        for length, adapter in [(20, "everything"), (1, ""), (2, "projections"), (1, "")]
    ]
    with serve(model, **flags) as server:
        assert server.info().max_context_tokens == BLOCK
        outputs = server.generate(*requests)
        assert server.stats().max_step_sequences == 1
    for output, expected in zip(outputs, same_bits.alone(cold, requests), strict=True):
        assert list(output.logprobs) == same_bits.as_promised(cold, expected.logprobs)


def test_constrained_answers_are_those_that_the_model_scores(server, cold):
    pattern, text = r"(\d[a-f]{2} ){16}", random_tokens(2 * BLOCK + 1, seed=8)
    requests = [prompt(text, "everything", max_tokens=70, temperature=1, seed=i) for i in range(3)]
    for request in requests:
        request.sampling.ignore_eos = False
        request.constraint.CopyFrom(pb.Constraint(regex=pattern))
    for cached in [0, 2 * BLOCK]:
        outputs = server.generate(*requests)
        assert outputs[0].usage.cached_tokens == cached
        for output in outputs:
            assert re.fullmatch(pattern, output.text)
            whole = prompt([*text, *output.token_ids], "everything", prompt_logprobs=True)
            scores = cold.generate(whole)[0].prompt_logprobs[-len(output.token_ids) :]
            assert list(output.logprobs) == same_bits.as_promised(server, scores)
