"""Every family classifies and embeds as transformers and PEFT do, in steps that also generate."""

import pytest
from support.cluster import serve_ranks
from support.heads import assert_every_task, every_task_on

# The values are the sizes of the classifier's head.
FAMILIES = {
    "llama": 50,
    "mistral": 1,
    "qwen2": 2,
    "qwen3": 1,
    "mixtral": 2,
    "qwen2_moe": 1,
    "qwen3_moe": 50,
    "olmo2": 2,
    "olmo3": 1,
    "smollm3": 2,
    "phi4_mini": 50,
    "gemma2": 2,
    "gemma3": 1,
    "gemma3_multimodal": 50,
    "ministral3": 2,
    "qwen3_5": 2,
    "qwen3_5_multimodal": 50,
    "qwen3_next": 1,
    "gpt_oss": 2,
    "deepseek_v3": 50,
}
# transformers has no classifier for these, so they get its generic one.
OTHER_FAMILIES = {
    "granite": 2,
    "granite_moe": 1,
    "granite_hybrid_experts": 2,
    "mistral3_multimodal": 1,
    "qwen3_5_moe": 2,
    "gemma4_experts": 1,
    "gemma4_multimodal": 50,
    "glm4_moe": 2,
    "glm4_moe_lite": 1,
}


def serve_family(model, ranks=1, **flags):
    case = every_task_on(model, (FAMILIES | OTHER_FAMILIES)[model])
    # Drafts would shorten the generation that the other calls have to meet.
    flags |= {"adapter_dir": case.adapter_dir, "dtype": "float32", "speculate": "off"}
    return case, serve_ranks(case.model, ranks, threads=ranks, **flags)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        *((model, {"ranks": ranks}) for model in FAMILIES for ranks in (1, 2)),
        *((model, {"ranks": 2}) for model in OTHER_FAMILIES),
        ("llama", {"ranks": 2, "nodes": 2}),
        ("llama", {"backend": "reference"}),
        ("qwen3_moe", {"ranks": 2, "expert_parallel": True, "expert_dispatch": "all_to_all"}),
    ],
    ids=str,
)
def test_float32(model, flags):
    """Some prompts are longer than the windows and than LongRoPE's short context."""
    case, serving = serve_family(model, **flags)
    with serving as server:
        assert_every_task(server, case)


@pytest.mark.parametrize("ranks", [1, 2])
def test_on_the_emulated_gpu(ranks):
    """The emulation is slow, so the prompts are short. Generation alone replays graphs."""
    memory = {"kv_cache_bytes": "1MiB", "adapter_device_bytes": "4MiB", "max_step_tokens": 64}
    case, serving = serve_family(
        "llama", ranks, program="loraplex_emulated", device="cuda", cuda_graph_batch=2, **memory
    )
    with serving as server:
        assert "CUDA" in server.info().backend
        assert_every_task(server, case, length=4, generated=6)
