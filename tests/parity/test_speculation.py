"""Speculation changes no bit of an answer, in random batches of every kind of request."""

import functools
import json
import random
import string

import pytest
from support.api import pb, prompt
from support.checkpoints import ATTENTION, MLP, save_byte_tokenizer, save_checkpoint
from support.family_models import FAMILIES
from support.parity import Case
from support.server import scratch_folder, serve
from support.web import ANY_PORT, Metrics, http_client

MODELS = {"dense": {}, "windowed": FAMILIES["gemma2"], "recurrent": FAMILIES["qwen3_5"]}
REQUESTS = 24
RECORD = {
    "type": "object",
    "properties": {"identifier": {"enum": ["abcdefghij", 36]}, "bad": {"type": "string"}},
    "required": ["identifier", "bad"],
}
BUDGET = {"type": "any_text", "max_tokens": 5}
CONSTRAINTS = [
    {"json_schema": json.dumps({"type": "array", "items": RECORD, "minItems": 2})},
    {"regex": r"(\d[a-c] forced text, (and more|or less); ){2,9}"},
    {"choice": {"texts": ["a decided face", "a decided fact of a case", "hijacked badge"]}},
    {"grammar": 'root ::= "(" root ")" | "[bead " root "]" | [xy]+'},
    {
        "structural_tag": json.dumps(
            {
                "format": {
                    "type": "plus",
                    "content": {"type": "tag", "begin": "<", "content": BUDGET, "end": "end>"},
                }
            }
        )
    },
]


@functools.cache
def case_of(name):
    case = Case(save_checkpoint(scratch_folder(), **MODELS[name]))
    save_byte_tokenizer(case.model)
    targets = ATTENTION + MLP + (["in_proj_qkv"] if name == "recurrent" else [])
    case.add("weak", target_modules=targets, strength=0.05)
    case.add("strong", r=7, target_modules=[*targets, "lm_head"])
    return case


def random_request(dice):
    def sometimes(chance, **fields):
        return fields if dice.random() < chance else {}

    phrase = dice.choices(range(256), k=dice.randint(1, 12))
    # A few favoured tokens make text that repeats itself, so that some drafts are right.
    favoured = {token: dice.uniform(4, 9) for token in dice.sample(phrase, min(3, len(phrase)))}
    sampling = {
        "max_tokens": dice.randint(1, 110),
        "ignore_eos": dice.random() < 0.7,
        "seed": dice.getrandbits(32),
        "top_logprobs": dice.choice([0, 3]),
        **sometimes(0.6, temperature=dice.uniform(0.2, 1.2)),
        **sometimes(0.2, top_k=5),
        **sometimes(0.2, top_p=0.8, min_p=0.02),
        **sometimes(0.5, logit_bias=favoured),
        **sometimes(0.25, repetition_penalty=dice.uniform(0.7, 1.3)),
        **sometimes(0.25, presence_penalty=0.3, frequency_penalty=dice.uniform(-0.2, 0.2)),
        **sometimes(0.35, stop=[*dice.sample(string.ascii_letters, 5), "or le"]),
        **sometimes(0.15, prompt_logprobs=True),
    }
    sampling |= sometimes(0.2, min_tokens=dice.randint(0, sampling["max_tokens"]))
    request = prompt(phrase * dice.randint(1, 6), dice.choice(["", "weak", "strong"]), **sampling)
    if not request.adapter_id and dice.random() < 0.3:
        request.adapters.add(adapter_id="weak", weight=dice.uniform(-1, 2))
        request.adapters.add(adapter_id="strong", weight=0.25)
    if dice.random() < 0.35:
        request.constraint.CopyFrom(pb.Constraint(**dice.choice(CONSTRAINTS)))
    elif dice.random() < 0.3:
        request.sampling.stop_token_ids.extend(dice.sample(range(256), 3))
    return request


def random_batches(seed):
    """The second batch varies the first one's seeds and biases, and the third repeats it. So drafts
    from earlier answers are right for a while, and then throughout."""
    dice = random.Random(seed)
    first = [random_request(dice) for _ in range(REQUESTS)]
    second = [pb.Prompt.FromString(request.SerializeToString()) for request in first]
    for request in second:
        request.sampling.logit_bias[dice.randrange(256)] = 5
        request.sampling.seed += dice.randrange(2)
    return [first, second, first]


def bits(outputs):
    """What the prefix cache supplies depends on what it has had to give up."""
    for output in outputs:
        output.usage.ClearField("cached_tokens")
    return outputs


def streamed(server, batch):
    outputs = [pb.Output() for _ in batch]
    for message in server.stream(*batch):
        for piece in message.outputs:
            piece.text = outputs[piece.index].text + piece.text
            outputs[piece.index].MergeFrom(piece)
    return outputs


def start(model, ranks, **flags):
    case = case_of(model)
    settings = {"dtype": "bfloat16", "device": "cpu", "threads": ranks, "http_address": ANY_PORT}
    return serve(
        case.model, adapter_dir=case.adapter_dir, tensor_parallel=ranks, **settings | flags
    )


def counts(server):
    with http_client(server.process) as http:
        metrics = Metrics(http)
    return [metrics(f"loraplex_{kind}_tokens_total") for kind in ("drafted", "accepted")]


@pytest.mark.parametrize(
    ("model", "ranks", "drafter", "tokens"),
    [
        ("dense", 1, None, 8),
        ("windowed", 1, None, 32),
        ("recurrent", 1, None, 3),
        ("dense", 2, None, 1),
        ("recurrent", 2, "recurrent", 4),
        ("dense", 1, "dense", 5),
        ("windowed", 1, "windowed", 6),
        ("dense", 1, "recurrent", 2),
    ],
)
def test_same_bits_with_and_without(model, ranks, drafter, tokens):
    batches = random_batches(f"{model} {ranks} {drafter}")
    with start(model, ranks, speculate="off") as server:
        expected = [bits(server.generate(*batch)) for batch in batches]
        assert counts(server) == [0, 0]
        info = server.info()
    assert any(output.stop_string for outputs in expected for output in outputs)

    flags = {"speculate": case_of(drafter).model if drafter else "ngram"}
    flags |= {"speculative_tokens": tokens, "adaptive_speculation": "false"}
    tight = 20 * info.kv_cache_bytes // info.stats.kv_blocks_total
    for limits in {}, {"kv_cache_bytes": tight, "max_step_tokens": 47}:
        with start(model, ranks, **flags, **limits) as server:
            assert [bits(streamed(server, batch)) for batch in batches] == expected
            drafted, accepted = counts(server)
            preemptions = server.stats().preemptions
            print(f"{accepted:.0f} of {drafted:.0f} accepted, {preemptions} preemptions")
            assert 100 < accepted < drafted - 100
            assert (preemptions > 0) == bool(limits)


def test_same_bits_by_default():
    """One request at a time leaves the most room for drafts."""
    requests = [request for batch in random_batches("default") for request in batch]
    answers = []
    for flags in {"speculate": "off"}, {}:
        with start("dense", 1, **flags) as server:
            answers.append([server.generate(request) for request in requests])
            accepted = counts(server)[1]
    assert answers[0] == answers[1]
    assert accepted > 100
