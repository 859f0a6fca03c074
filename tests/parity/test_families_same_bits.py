"""Windows, recurrent states and LongRoPE's switch change no bit on the tuned back end."""

import itertools

import pytest
from support import same_bits
from support.api import prompt, random_tokens, scored_prompt
from support.family_models import family_case
from support.server import serve

# The first twelve start together in a small cache, and then outgrow it.
BATCH = [
    *(scored_prompt([token], "projections", max_tokens=100) for token in range(12)),
    *same_bits.batch("everything", "projections"),
]
TIGHT_KV_BLOCKS = 23
MODELS = [
    "gemma2",
    "gemma3_aligned",
    "granite_hybrid_experts",
    "ministral3",
    "olmo3",
    "phi3",
    "phi4_mini",
    "smollm3",
]
MODELS_ON_TWO_RANKS_TOO = [
    "deepseek_v3",
    "gemma4",
    "gemma4_experts",
    "gemma4_layer_inputs",
    "glm4_moe",
    "gpt_oss",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_next",
]


def numbers(output):
    return list(output.token_ids), list(output.logprobs)


def asked(tokens):
    """Scoring a prompt would keep it from the prefix cache."""
    return prompt(tokens, "everything", max_tokens=9, logprobs=True)


@pytest.mark.parametrize(
    ("model", "ranks"),
    [*itertools.product(MODELS, [1]), *itertools.product(MODELS_ON_TWO_RANKS_TOO, [1, 2])],
)
def test_alone_batched_chunked_preempted_and_cached(model, ranks):
    case = family_case(model)
    flags = {"adapter_dir": case.adapter_dir, "dtype": "bfloat16", "tensor_parallel": ranks}
    start = random_tokens(130)
    questions = [start + random_tokens(9, seed) for seed in (1, 2)]
    with serve(case.model, threads=1, **flags) as server:
        expected = same_bits.alone(server, BATCH)
        assert server.generate(*BATCH) == expected
        first, second = (server.generate(asked(tokens))[0] for tokens in questions)
        assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, 128)
        info = server.info()

    tight = TIGHT_KV_BLOCKS * info.kv_cache_bytes // info.stats.kv_blocks_total
    flags |= {"kv_cache_bytes": tight, "speculate": "off"}
    with serve(case.model, threads=2, max_step_tokens=23, **flags) as other:
        assert other.generate(*BATCH) == expected
        # One Phi only slides, so it never outgrows the room that it started with. The other gives
        # up its KV at LongRoPE's switch, before the cache is full.
        assert other.stats().preemptions > 0 or model.startswith("phi")
        (uncached,) = other.generate(asked(questions[1]))
    assert uncached.usage.cached_tokens == 0
    assert numbers(uncached) == numbers(second)
