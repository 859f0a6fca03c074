"""Quantization on gpt-oss, DeepSeek, GLM, Gemma 4 and Qwen3.5, as published and at load."""

import functools
import re
from unittest import mock

import pytest
import torch
from support.api import random_tokens, scored_prompt
from support.checkpoints import ATTENTION, edit_json, edit_tensors, save_checkpoint
from support.family_kinds import EXPERTS, family_kinds
from support.family_models import FAMILIES, family_case
from support.parity import TOLERANCE, Case, assert_numbers_match, assert_parity
from support.quantized_models import WEIGHTS, copy_of
from support.server import refusal, scratch_folder, serve
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

TWO_RANKS = {"tensor_parallel": 2}
WHOLE_EXPERTS = {"tensor_parallel": 2, "expert_parallel": True}


def serve_on(model, case, **flags):
    return serve(model, adapter_dir=case.adapter_dir, dtype="float32", **flags)


def set_quantization(model, settings):
    with edit_json(model / "config.json") as config:
        config["quantization_config"] = settings


@functools.cache
def mxfp4(width, hidden=64):
    """Random codes, and the model that transformers makes of them."""
    sizes = {"hidden_size": hidden, "intermediate_size": width}
    meant = Case(save_checkpoint(scratch_folder(), **FAMILIES["gpt_oss"] | sizes))
    stored = copy_of(meant.model)
    with edit_tensors(stored / WEIGHTS) as codes, edit_tensors(meant.model / WEIGHTS) as values:
        for key in [key for key in codes if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = codes.pop(key).shape
            groups, lowest = (experts, outputs, inputs // 32), 122 if "gate_up" in key else 118
            blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            scales = torch.randint(lowest, lowest + 3, groups, dtype=torch.uint8)
            scales[0, 0, 0] = 0
            codes[f"{key}_blocks"], codes[f"{key}_scales"] = blocks, scales
            values[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    set_quantization(stored, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    meant.add("experts", target_modules=ATTENTION, **EXPERTS)
    return stored, meant


# Two ranks divide the second group of 32.
@pytest.mark.parametrize("flags", [{}, TWO_RANKS, WHOLE_EXPERTS, {"backend": "reference"}], ids=str)
def test_mxfp4(flags):
    stored, meant = mxfp4(96)
    with serve_on(stored, meant, **flags) as server:
        assert_parity(server, meant)


def test_mxfp4_experts_stay_at_four_bits():
    # A GPU keeps scales for whole tiles of this many outputs.
    hidden = 128

    def weight_bytes(width):
        with serve_on(*mxfp4(width, hidden)) as server:
            return server.info().weight_bytes

    values = 2 * 5 * 3 * hidden * (352 - 96)
    # A group of 32 has a scale of 16 bits, and a row a bias of 32.
    bits = 8 * (weight_bytes(352) - weight_bytes(96)) / values
    assert 4 < bits < 5


@pytest.mark.parametrize(
    ("ending", "change", "phrase"),
    [
        ("down_proj_scales", lambda scales: torch.full_like(scales, 255), "NaN"),
        ("down_proj_scales", lambda scales: scales.float(), "dtype"),
        ("gate_up_proj_blocks", lambda blocks: blocks.flatten(2), "shape"),
        ("gate_up_proj_bias", lambda bias: bias[:, :0], "no stack of experts"),
    ],
)
def test_bad_mxfp4_is_refused_by_name(ending, change, phrase):
    model, key = copy_of(mxfp4(96)[0]), f"model.layers.1.mlp.experts.{ending}"
    with edit_tensors(model / WEIGHTS) as tensors:
        tensors[key] = change(tensors[key])
    assert re.search(f"{key}: .*{phrase}", refusal(model))


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        # A block has rows of both the gate and the up projection.
        ({"weight_block_size": (16, 8)}, TWO_RANKS),
        ({"weight_block_size": (16, 8), "scale_fmt": "ue8m0"}, WHOLE_EXPERTS),
        ({"weight_block_size": None, "activation_scheme": "static"}, {}),
    ],
    ids=str,
)
def test_stacked_fp8_as_transformers_saves_it(options, flags):
    sizes = {"hidden_size": 64, "intermediate_size": 48, "moe_intermediate_size": 24}
    heads = {"head_dim": 16, "global_head_dim": 32}
    original = save_checkpoint(scratch_folder(), **FAMILIES["gemma4_experts"] | sizes | heads)
    settings = FineGrainedFP8Config(modules_to_not_convert=["router.proj", "lm_head"], **options)
    stored, meant = scratch_folder(), Case(copy_of(original))
    # It asks for a GPU, but needs none to quantize.
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        model = AutoModelForCausalLM.from_pretrained(
            original, quantization_config=settings, device_map="cpu"
        )
    model.save_pretrained(stored)
    codes = model.state_dict()
    assert codes["model.layers.0.experts.gate_up_proj"].dtype == torch.float8_e4m3fn
    with edit_tensors(meant.model / WEIGHTS) as values:
        for key in [key for key in values if f"{key}_scale_inv" in codes]:
            scales = codes[f"{key}_scale_inv"].float()
            for axis in (-2, -1):
                scales = scales.repeat_interleave(
                    codes[key].shape[axis] // scales.shape[axis], axis
                )
            values[key] = codes[key].float() * scales
    meant.add("experts", target_modules=["q_proj"], **EXPERTS)
    with serve_on(stored, meant, **flags) as server:
        assert_parity(server, meant)


def block_scales(weight, rows, columns, largest):
    """A scale for each block, the last ones short, and each value's."""
    scales = torch.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / largest
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return scales, spread[: len(weight), : weight.shape[1]]


def fp8(weight, name="weight_scale_inv", block=(16, 8)):
    scales, spread = block_scales(weight, *block, 448)
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, name: scales}, codes.float() * spread


def fp8_channels(weight):
    return fp8(weight, "weight_scale", (1, weight.shape[1]))


def gptq(weight):
    """Symmetric, in groups of 16. The first format stores the zero point, 8, less one."""
    scales, spread = block_scales(weight, 1, 16, 7)
    codes = (weight / spread).round()
    fields = torch.nn.functional.pad(codes.long() + 8, (0, -weight.shape[1] % 8))
    words = (fields.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).to(torch.int32)
    zeros = torch.full((scales.shape[1], -(-len(weight) // 8)), 0x77777777, dtype=torch.int32)
    groups = torch.arange(weight.shape[1], dtype=torch.int32) // 16
    return {
        "qweight": words.T,
        "qzeros": zeros,
        "scales": scales.T,
        "g_idx": groups,
    }, codes * spread


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 8]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": True, "desc_act": False}
FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
LANGUAGE = "model.language_model"
# Each has a family, the modules that are quantized, their format and the settings.
RELEASES = {
    "deepseek": ("deepseek_v3", r"_proj", fp8, FP8 | {"fmt": "e4m3", "scale_fmt": "ue8m0"}),
    "deepseek_4_bits": ("deepseek_v3", r"_proj$", gptq, GPTQ),
    "glm": (
        "glm4_moe",
        r"_proj",
        fp8_channels,
        {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "ignore": ["lm_head", "model.layers.1.mlp.gate", "model.layers.2.eh_proj"],
            "config_groups": {
                "group_0": {
                    "targets": ["Linear"],
                    "weights": FLOAT8 | {"strategy": "channel", "dynamic": False},
                    "input_activations": FLOAT8 | {"strategy": "token", "dynamic": True},
                }
            },
        },
    ),
    "qwen3_5": (
        "qwen3_5_moe_multimodal",
        r"language_model.*(_proj|_qkv|_z)$",
        fp8,
        FP8
        | {"weight_per_tensor": False, "act_per_tensor": False}
        | {"modules_to_not_convert": [f"{LANGUAGE}.layers.0.linear_attn.in_proj_a", "mtp.fc"]},
    ),
    "qwen3_5_4_bits": (
        "qwen3_5_moe_multimodal",
        r"\.experts\.",
        gptq,
        GPTQ | {"dynamic": {f"{LANGUAGE}.embed_tokens": {}, "-:.*attn.*": {}, "-:.*visual.*": {}}},
    ),
    "qwen3_next_4_bits": ("qwen3_next", r"_proj", gptq, GPTQ),
}


@pytest.mark.parametrize("release", RELEASES)
def test_release(release):
    family, chosen, encode, settings = RELEASES[release]
    case = family_case(family)
    stored, meant = (
        copy_of(case.model),
        Case(copy_of(case.model), case.adapter_dir, ["projections"]),
    )
    with edit_tensors(stored / WEIGHTS) as codes, edit_tensors(meant.model / WEIGHTS) as values:
        for key in list(codes):
            module = key.removesuffix(".weight")
            if codes[key].dim() == 2 and re.search(chosen, module):
                parts, values[key] = encode(codes.pop(key))
                codes |= {f"{module}.{name}": part for name, part in parts.items()}
        # Releases hold a layer that drafts tokens, quantized like the others.
        draft = "mtp.layers.0" if family.startswith("qwen") else "model.layers.2"
        parts, _ = encode(torch.ones(8, 8))
        codes |= {f"{draft}.self_attn.o_proj.{name}": part for name, part in parts.items()}
        assert any(".experts.0." in key and "scale" in key for key in codes)
    set_quantization(stored, settings)
    with serve_on(stored, meant, **TWO_RANKS) as server:
        assert_parity(server, meant)


AT_LOAD = ["qwen3_5_moe", "qwen3_next", "gemma4_layer_inputs", "gemma4_experts", "gpt_oss"]
AT_LOAD += ["glm4_moe", "deepseek_v3_plain_queries"]
KEPT = r"conv1d|in_proj_(a|b|ba)\.|kv_b_proj|router|gate\.weight|bias|embed_tokens_per_layer"


@pytest.mark.parametrize(
    ("name", "scheme"), [*((name, "w8a16") for name in AT_LOAD), ("qwen3_5_moe", "fp8")]
)
def test_quantize_rounds_all_but_what_is_kept(name, scheme):
    case = family_case(name)
    rounded = Case(copy_of(case.model), case.adapter_dir, ["projections"])
    with edit_tensors(rounded.model / WEIGHTS) as tensors:
        untied = "lm_head.weight" in tensors
        for key, weight in tensors.items():
            kept = re.search(KEPT, key.replace("per_layer_input_gate", ""))
            if weight.dim() > 1 and not kept and not (untied and "embed_tokens" in key):
                inputs = 1 if name == "gpt_oss" else -1
                float8 = scheme == "fp8" and "lm_head" not in key
                scales = weight.abs().amax(inputs, keepdim=True) / (448 if float8 else 127)
                codes = weight / scales
                codes = codes.to(torch.float8_e4m3fn).float() if float8 else codes.round()
                tensors[key] = codes * scales
    with serve_on(case.model, rounded, quantize=scheme) as server:
        assert_parity(server, rounded)


@pytest.mark.parametrize("name", AT_LOAD)
def test_w8a8_calibrates_and_stays_close(name):
    case, tokens = family_case(name), random_tokens(100)
    with serve_on(case.model, case, quantize="w8a8", **TWO_RANKS) as server:
        (output,) = server.generate(scored_prompt(tokens, "projections"))
    exact, base = case.oracle.scores(tokens, "projections"), case.oracle.scores(tokens)
    error = (torch.tensor(output.prompt_logprobs) - exact).abs().mean()
    assert TOLERANCE < error < (exact - base).abs().mean() / 4


# Each has a layer, the adapters to try, and norms with what they add to their weight and readers.
FOLDS = {
    "qwen3_5": (
        f"{LANGUAGE}.layers.0",
        ["plain", "tinker", "activated", "saved_norms"],
        [("input_layernorm", 1, "in_proj"), ("linear_attn.norm", 0, "out_proj")],
    ),
    "deepseek_v3": (
        "model.layers.1",
        ["lora_bias", "all_linear", "saved_router", "bias_all"],
        [
            ("input_layernorm", 0, "_a_proj"),
            ("self_attn.q_a_layernorm", 0, "q_b_proj"),
            ("self_attn.kv_a_layernorm", 0, "kv_b_proj"),
            ("post_attention_layernorm", 0, r"(gate|up)_proj|gate\."),
        ],
    ),
    "gpt_oss": (
        "model.layers.1",
        ["plain", "tinker", "saved_router", "bias_all"],
        [("post_attention_layernorm", 0, "gate_up_proj|router")],
    ),
}


@pytest.mark.parametrize("base", FOLDS)
def test_folded_scales_are_undone_exactly(base):
    case, (layer, adapters, norms) = family_kinds(base), FOLDS[base]
    folded = copy_of(case.model).rename(scratch_folder() / "folded")
    torch.manual_seed(0)
    with edit_tensors(folded / WEIGHTS) as tensors:
        for norm, offset, readers in norms:
            weight = tensors[f"{layer}.{norm}.weight"]
            fold = torch.empty_like(weight).uniform_(-2, 2).exp2()
            weight.copy_((weight + offset) / fold - offset)
            for key, matrix in tensors.items():
                if key.startswith(layer) and re.search(readers, key) and "bias" not in key:
                    by_input = matrix.mT if matrix.dim() == 3 else matrix
                    by_input *= fold.repeat(by_input.shape[-1] // len(fold))
    requests = [scored_prompt(case.tokens(name), name) for name in adapters]
    with serve_on(folded, case, original_model=case.model) as server:
        for request, output in zip(requests, server.generate(*requests), strict=True):
            assert_numbers_match(case, request.adapter_id, request, output)
