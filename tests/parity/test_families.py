"""The families that are not shaped like Llama give the answers of transformers and PEFT."""

import shutil
import subprocess

import pytest
import torch
from support.api import prompt, random_tokens, scored_prompt
from support.checkpoints import edit_json, edit_tensors, save_checkpoint
from support.family_models import FAMILIES, SHORT_CONTEXT, family_case
from support.parity import (
    LEAST_EFFECT,
    Case,
    assert_close,
    assert_half_precision,
    assert_output_matches,
    assert_parity,
)
from support.same_bits import as_promised
from support.server import binary, refusal, scratch_folder, serve

# These differ from another case only in what does not depend on the number of ranks.
VARIANTS = [
    "qwen3_5_multimodal",
    "qwen3_5_moe_multimodal",
    "gemma4_multimodal",
    "gemma4_unified",
    "deepseek_v3_plain_queries",
    "glm4_moe_lite",
]


def serve_case(case, **flags):
    return serve(case.model, adapter_dir=case.adapter_dir, **{"dtype": "float32"} | flags)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        *(
            (model, {"tensor_parallel": ranks})
            for model in FAMILIES
            for ranks in ((2,) if model in VARIANTS else (1, 2))
        ),
        *((model, {"backend": "reference"}) for model in ["gemma2", "phi4_mini", "ministral3"]),
        ("olmo3", {"backend": "reference", "tensor_parallel": 2}),
        # Some ranks hold only a KV head that an earlier rank holds too.
        ("olmo2", {"tensor_parallel": 4}),
        (
            "granite_hybrid_experts",
            {"tensor_parallel": 2, "expert_parallel": True, "expert_dispatch": "all_to_all"},
        ),
        *((model, {"tensor_parallel": 3}) for model in ["qwen3_next", "gemma4_layer_inputs"]),
        *((model, {"backend": "reference"}) for model in ["qwen3_5_moe", "deepseek_v3"]),
        *(
            (
                model,
                {"tensor_parallel": ranks, "expert_parallel": True, "expert_dispatch": dispatch},
            )
            for model, ranks, dispatch in [
                ("gemma4_experts", 2, "all_to_all"),
                ("gpt_oss", 2, "replicated"),
                ("deepseek_v3", 3, "all_to_all"),
            ]
        ),
    ],
    ids=str,
)
def test_float32(model, flags):
    """The prompts are longer than the windows and than LongRoPE's short context."""
    case = family_case(model)
    with serve_case(case, **flags) as server:
        assert_parity(server, case)


@pytest.mark.parametrize(
    "model",
    [
        "gemma3_aligned",
        "olmo3",
        "phi4_mini",
        "qwen3_5",
        "qwen3_next",
        "gemma4_layer_inputs",
        "gpt_oss",
        "glm4_moe",
        "deepseek_v3",
    ],
)
def test_bfloat16(model):
    case = family_case(model)
    with serve_case(case, dtype="bfloat16") as server:
        assert_half_precision(server, case, case.mixed_batch())


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sequence_that_outgrows_longropes_short_context(ranks):
    """Each token must come from a whole pass over the tokens before it, with the table that their
    number calls for. A short sequence shares the batch."""
    case = family_case("phi4_mini")
    tokens = random_tokens(SHORT_CONTEXT - 4)
    crossing = scored_prompt(tokens, "everything", max_tokens=10)
    short = scored_prompt(tokens[:35], "everything", max_tokens=10)
    with serve_case(case, tensor_parallel=ranks, max_step_tokens=29) as server:
        output, short_output = server.generate(crossing, short)
    assert_output_matches(case, short, short_output)
    whole = [*tokens, *output.token_ids]
    assert_close(output.prompt_logprobs, case.oracle.scores(tokens, "everything"), "prompt")
    stepwise = torch.stack(
        [
            case.oracle.logprobs(whole[:length], "everything")[-1, whole[length]]
            for length in range(len(tokens), len(whole))
        ]
    )
    assert_close(output.logprobs, stepwise, "output")
    long_throughout = case.oracle.scores(whole, "everything")[len(tokens) - 1 :]
    assert (stepwise - long_throughout)[:5].abs().mean() > LEAST_EFFECT


def test_kv_of_a_short_sequence_is_no_prefix_of_a_long_one():
    case = family_case("phi4_mini")
    tokens = random_tokens(SHORT_CONTEXT + 20)
    with serve_case(case) as server:
        server.generate(prompt(tokens[:40], max_tokens=1))
        first, again = (
            server.generate(prompt(tokens, max_tokens=1, logprobs=True))[0] for _ in range(2)
        )
        expected = as_promised(server, first.logprobs)
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 64)
    assert_close(first.logprobs, case.oracle.scores([*tokens, *first.token_ids])[-1:], "first")
    assert list(again.logprobs) == expected


def test_at_eight_windows_gemma_3_holds_a_third_of_full_attentions_kv():
    # No instruction set pads a head of this size.
    window, config = 512, FAMILIES["gemma3_aligned"] | {"head_dim": 32}
    config |= {"sliding_window": window, "max_position_embeddings": 1 << 15}
    model = save_checkpoint(scratch_folder(), **config)
    with serve(model, dtype="float32", speculate="off") as server:
        stream = server.stream(prompt(random_tokens(8 * window), max_tokens=20000))
        next(stream)
        info = server.info()
        stream.cancel()
    assert info.stats.running_sequences == 1
    held = info.stats.kv_blocks_used * info.kv_cache_bytes / info.stats.kv_blocks_total
    tokens = info.stats.computed_tokens
    full_attention = tokens * config["num_hidden_layers"] * 2 * config["head_dim"] * 4
    print(f"{held / full_attention:.3f} of full attention's KV at {tokens} tokens")
    assert 0 < held <= full_attention / 3


@pytest.mark.parametrize(
    ("model", "field", "value", "phrase"),
    [
        ("granite_hybrid", "layer_types", ["attention", "mamba"], "Mamba layers"),
        ("gemma3", "use_bidirectional_attention", True, "use_bidirectional_attention"),
        ("olmo3", "rope_parameters", {"rope_type": "yarn", "factor": 2}, "sliding_attention's"),
        ("phi4_mini", "rope_scaling", {"type": "longrope", "short_factor": [1]}, "short_factor"),
        ("granite", "partial_rotary_factor", 0.5, "partial_rotary_factor"),
        ("mistral3_multimodal", "text_config", {"model_type": "mamba"}, "text_config.model_type"),
    ],
    ids=str,
)
def test_what_is_not_computed_is_refused_by_name(model, field, value, phrase):
    folder = shutil.copytree(family_case(model).model, scratch_folder() / "model")
    with edit_json(folder / "config.json") as config:
        config[field] = value
    assert phrase in refusal(folder)


_SIX_LAYERS = {"num_hidden_layers": 6, "sliding_window": 19, "head_dim": 10}


@pytest.mark.parametrize(
    ("model_type", "older"),
    [
        ("gemma2", {"rope_theta": 300.0}),
        (
            "gemma3_text",
            {
                "rope_theta": 3000.0,
                "rope_local_base_freq": 50.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 3,
            },
        ),
        ("olmo3", {"rope_theta": 5e5, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    ],
    ids=str,
)
def test_configs_of_transformers_4_that_list_no_layer_types(model_type, older):
    case = Case(save_checkpoint(scratch_folder(), model_type, **_SIX_LAYERS))
    with edit_json(case.model / "config.json") as config:
        for key in ["rope_parameters", "layer_types", "_sliding_window_pattern"]:
            config.pop(key, None)
        config.update(older)
    with serve_case(case) as server:
        assert_parity(server, case)


def test_gemma_4_as_published():
    """Two fields size its full layers, and layers that share KV still store their k."""
    config = FAMILIES["gemma4_multimodal"]
    sizes = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 22}
    case = Case(
        save_checkpoint(scratch_folder(), **config | {"text_config": config["text_config"] | sizes})
    )
    with edit_json(case.model / "config.json") as saved:
        del saved["text_config"]["per_layer_config"]
        saved["text_config"] |= sizes | {"use_bidirectional_attention": "vision"}
    with edit_tensors(case.model / "model.safetensors") as tensors:
        for name in [name for name in tensors if "language_model.layers.1.self_attn.k_" in name]:
            tensors[name.replace("layers.1", "layers.3")] = tensors[name]
    with serve_case(case) as server:
        assert_parity(server, case)


@pytest.mark.parametrize(
    ("model", "last", "draft"),
    [
        ("deepseek_v3", "model.layers.1.", "model.layers.2."),
        ("qwen3_next", "model.layers.1.", "mtp.layers.0."),
    ],
)
def test_layers_that_draft_later_tokens_are_passed_over(model, last, draft):
    case = family_case(model)
    folder = shutil.copytree(case.model, scratch_folder() / "model")
    with edit_tensors(folder / "model.safetensors") as tensors:
        for name in [name for name in tensors if name.startswith(last)]:
            tensors[name.replace(last, draft)] = tensors[name]
    with serve(folder, adapter_dir=case.adapter_dir, dtype="float32") as server:
        assert_parity(server, case)


@pytest.mark.parametrize(
    "model", ["qwen3_5_moe_multimodal", "qwen3_next", "gemma4_multimodal", "gpt_oss", "deepseek_v3"]
)
def test_the_load_testers_adapters_load(model):
    model_flag, folder = f"--model={family_case(model).model}", scratch_folder()
    for command in [
        ["bench", model_flag, f"--write_adapters={folder}", "--num_adapters=1"],
        ["check", model_flag, folder / "synthetic-0"],
    ]:
        result = subprocess.run([binary(), *command], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    assert "passed over" not in result.stdout
