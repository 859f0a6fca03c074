"""The logit bias and the penalties, against transformers."""

import pytest
import torch
from support.api import random_tokens, scored_prompt
from support.cluster import serve_ranks
from support.dense_models import dense_case
from support.parity import assert_close
from support.same_bits import alone, batch, preemptible, tight_kv_cache_bytes
from support.server import serve
from transformers import LogitsProcessorList

PROMPT = random_tokens(60)
NEW_TOKENS = 30
# Ids in each rank's half of the vocabulary.
BIAS = {3: 2.5, 150: 3.0, 290: 2.75, 301: -4.0}
SETTINGS = [
    {"logit_bias": BIAS},
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.6},
    {"presence_penalty": -2.0},
    {"frequency_penalty": -0.7},
    {
        "logit_bias": BIAS,
        "repetition_penalty": 1.2,
        "presence_penalty": -1.0,
        "frequency_penalty": 0.3,
    },
]


def greedy(model, logit_bias=None, repetition_penalty=1.0, presence_penalty=0, frequency_penalty=0):
    def as_openai_defines_them(ids, logits):
        counts = torch.bincount(ids[0, len(PROMPT) :], minlength=logits.shape[-1])
        return logits - counts * frequency_penalty - (counts > 0) * presence_penalty

    return model.generate(
        input_ids=torch.tensor([PROMPT]),
        max_new_tokens=NEW_TOKENS,
        eos_token_id=-1,
        sequence_bias=logit_bias and {(token,): bias for token, bias in logit_bias.items()},
        repetition_penalty=repetition_penalty,
        logits_processor=LogitsProcessorList([as_openai_defines_them]),
    )[0, len(PROMPT) :].tolist()


@pytest.fixture(scope="module")
def case():
    return dense_case("mistral")


@pytest.fixture(scope="module")
def expected(case):
    model = case.oracle.model(case.adapters[0])
    answers = [greedy(model, **settings) for settings in SETTINGS]
    assert len({tuple(answer) for answer in [*answers, greedy(model)]}) == len(SETTINGS) + 1
    return answers


@pytest.mark.parametrize(("ranks", "backend"), [(1, "tuned"), (2, "tuned"), (1, "reference")])
def test_answers_are_those_of_transformers(case, expected, ranks, backend):
    name = case.adapters[0]
    requests = [scored_prompt(PROMPT, name, max_tokens=NEW_TOKENS, **s) for s in SETTINGS]
    flags = {"adapter_dir": case.adapter_dir, "dtype": "float32", "backend": backend}
    with serve_ranks(case.model, ranks, threads=ranks, **flags) as server:
        outputs = server.generate(*requests)
    assert [list(output.token_ids) for output in outputs] == expected
    for output in outputs:
        raw = case.oracle.scores([*PROMPT, *output.token_ids], name)[-NEW_TOKENS:]
        assert_close(output.logprobs, raw, "logprobs")


def test_a_penalised_answer_is_the_same_alone_batched_and_preempted(case):
    requests = batch(case.adapters[0], "")
    for request in requests:
        request.sampling.MergeFrom(type(request.sampling)(**SETTINGS[-1]))
    flags = {"adapter_dir": case.adapter_dir, "threads": 1}
    model = preemptible(case.model)
    with serve(model, **flags) as server:
        expected = alone(server, requests)
        assert expected != alone(server, batch(case.adapters[0], ""))
        assert server.generate(*requests) == expected
        tight = tight_kv_cache_bytes(server)
    with serve(model, kv_cache_bytes=tight, speculate="off", max_step_tokens=37, **flags) as server:
        assert server.generate(*requests) == expected
        assert server.stats().preemptions > 0
