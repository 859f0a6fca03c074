"""On the tuned back end, nothing but the input decides any bit of a label or an embedding."""

import functools
import itertools

import pytest
from support import same_bits
from support.api import pb, prompt, random_tokens, scored_prompt
from support.heads import every_task_on, in_one_step, logits_of, read
from support.server import TIMEOUT_SECONDS, serve, wait_until

# Each kind's adapter, and its settings if it embeds.
KINDS = {
    "sequence": ("classifier", {}),
    "last": ("embedder", {"pooling": pb.POOLING_LAST_TOKEN}),
    "tokens": ("tagger", {}),
    "mean": ("embedder", {"pooling": pb.POOLING_MEAN}),
}
READ_ONE_ROW = ["sequence", "last"]
WRITING = scored_prompt(random_tokens(5), "writer", max_tokens=60)
_salts = map(str, itertools.count())


def send(server, inputs, salt=None, priority=0):
    """Starts a call for pairs of a kind and tokens. Without `salt`, none finds cached KV."""
    prompts = [read(tokens, KINDS[kind][0], **KINDS[kind][1]) for kind, tokens in inputs]
    for request in prompts:
        request.cache_salt = salt or next(_salts)
    if prompts[0].HasField("embedding"):
        method, message = server.stub.Embed, pb.EmbedRequest
    else:
        method, message = server.stub.Classify, pb.ClassifyRequest
    return method.future(message(prompts=prompts, priority=priority), timeout=TIMEOUT_SECONDS)


def ask(server, inputs, salt=None):
    return send(server, inputs, salt).result().outputs


def numbers(outputs):
    return [list(out.values) if hasattr(out, "values") else logits_of(out) for out in outputs]


def alone(server, inputs):
    return numbers(ask(server, [one])[0] for one in inputs)


def assert_same(server, inputs, expected):
    assert numbers(ask(server, inputs)) == expected


def batch(kinds, lengths):
    return [(kind, random_tokens(length)) for kind in kinds for length in lengths]


def starter(model, dtype, ranks):
    case = every_task_on(model)
    flags = {"adapter_dir": case.adapter_dir, "dtype": dtype, "tensor_parallel": ranks}
    return functools.partial(serve, case.model, speculate="off", **flags)


@pytest.mark.parametrize(
    ("model", "dtype", "ranks"),
    [
        ("llama_biased", "float32", 1),
        ("llama_aligned", "bfloat16", 2),
        ("gemma3", "bfloat16", 1),
        ("qwen3_5_moe", "bfloat16", 2),
    ],
)
def test_alone_batched_cached_and_chunked(model, dtype, ranks):
    start = starter(model, dtype, ranks)
    calls = [batch(["last", "mean"], [1, 70]), batch(["sequence", "tokens"], [1, 33, 97])]
    with start(threads=1) as server:
        expected = [alone(server, inputs) for inputs in calls]
        (written,) = server.generate(WRITING)
        for inputs, answers in zip(calls, expected, strict=True):
            call = functools.partial(assert_same, server, inputs, answers)
            assert in_one_step(server, WRITING, len(inputs), call) == written

        for kind in KINDS:
            first, second = ([(kind, random_tokens(130) + random_tokens(9, i))] for i in (1, 2))
            ask(server, first, salt=kind)
            outputs = ask(server, second, salt=kind)
            assert outputs[0].usage.cached_tokens == (128 if kind in READ_ONE_ROW else 0)
            assert numbers(outputs) == alone(server, second)

    with start(threads=2, max_step_tokens=23) as other:
        for inputs, answers in zip(calls, expected, strict=True):
            assert_same(other, inputs, answers)
        assert other.stats().max_step_tokens == 23


@pytest.mark.parametrize("ranks", [1, 2])
def test_across_a_preemption(ranks):
    """A generation outgrows the cache while an input, whose priority makes it give way, is read."""
    start = starter("llama_biased", "float32", ranks)
    inputs = batch(KINDS, [200])
    growing = prompt([1], "writer", max_tokens=40)
    with start() as server:
        expected = alone(server, inputs)
        (written,) = server.generate(growing)
        tight = same_bits.tight_kv_cache_bytes(server)
    with start(kv_cache_bytes=tight, max_step_tokens=2) as other:

        def is_preempted(one, answer):
            """The two calls may miss each other. The copies take turns in the cache."""
            before, copies = other.stats().preemptions, 3
            reading = send(other, [one] * copies, priority=1)
            assert other.generate(growing) == [written]
            assert numbers(reading.result().outputs) == [answer] * copies
            return other.stats().preemptions > before

        for one, answer in zip(inputs, expected, strict=True):
            wait_until(functools.partial(is_preempted, one, answer))
