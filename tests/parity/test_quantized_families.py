"""Quantization and folded scales follow each family's own wiring."""

import pytest
import torch
from support.api import random_tokens, scored_prompt
from support.checkpoints import edit_json, edit_tensors
from support.family_models import family_case
from support.parity import TOLERANCE, Case, assert_parity
from support.quantized_models import WEIGHTS, copy_of
from support.server import serve


def serve_on(model, case, **flags):
    return serve(model, adapter_dir=case.adapter_dir, dtype="float32", **flags)


def is_projection(name, tensor):
    return ".layers." in name and "vision" not in name and tensor.dim() == 2


def int8_rows(weight):
    scales = weight.abs().amax(1, keepdim=True) / 127
    return (weight / scales).round() * scales


@pytest.mark.parametrize("name", ["phi3", "granite_hybrid", "gemma3_multimodal"])
def test_w8a16_rounds_every_projection_and_the_head(name):
    case = family_case(name)
    rounded = Case(copy_of(case.model), copy_of(case.adapter_dir), ["projections"])
    with edit_tensors(rounded.model / WEIGHTS) as tensors:
        head = next((key for key in tensors if "lm_head" in key), None)
        head = head or next(key for key in tensors if "embed_tokens" in key)
        for key in [head, *(key for key in tensors if is_projection(key, tensors[key]))]:
            tensors[key] = int8_rows(tensors[key])
    with serve_on(case.model, rounded, quantize="w8a16") as server:
        assert_parity(server, rounded)


@pytest.mark.parametrize("name", ["olmo3", "gemma2", "granite_hybrid_experts"])
def test_w8a8_calibrates_and_stays_close(name):
    case, tokens = family_case(name), random_tokens(100)
    with serve_on(case.model, case, quantize="w8a8", tensor_parallel=2) as server:
        (output,) = server.generate(scored_prompt(tokens, "projections"))
    exact, base = case.oracle.scores(tokens, "projections"), case.oracle.scores(tokens)
    error = (torch.tensor(output.prompt_logprobs) - exact).abs().mean()
    assert TOLERANCE < error < (exact - base).abs().mean() / 4


def test_fp8_with_one_scale_for_each_tensor_as_mistral_publishes_it():
    case = family_case("mistral3_multimodal")
    stored = copy_of(case.model)
    meant = Case(copy_of(case.model), case.adapter_dir, ["projections"])
    with edit_tensors(stored / WEIGHTS) as codes, edit_tensors(meant.model / WEIGHTS) as values:
        for key in [key for key in codes if is_projection(key, codes[key])]:
            scale = codes[key].abs().max() / 448
            codes[key] = (codes[key] / scale).to(torch.float8_e4m3fn)
            codes[f"{key}_scale_inv"] = scale
            codes[key.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
            values[key] = codes[key].float() * scale
    with edit_json(stored / "config.json") as config:
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "static",
            "weight_block_size": None,
            "modules_to_not_convert": ["model.vision_tower", "lm_head"],
        }
    with serve_on(stored, meant, tensor_parallel=2) as server:
        assert_parity(server, meant)


ALL = slice(None)
# Each entry is a module whose outputs are divided, which of them, and the modules that read them.
FOLDS = {
    "gemma3": [
        ("input_layernorm", ALL, [f"self_attn.{name}_proj" for name in "qkv"]),
        ("pre_feedforward_layernorm", ALL, ["mlp.gate_proj", "mlp.up_proj"]),
        ("mlp.up_proj", ALL, ["mlp.down_proj"]),
    ],
    "olmo2": [("mlp.up_proj", ALL, ["mlp.down_proj"])],
    "phi3": [
        ("input_layernorm", ALL, ["self_attn.qkv_proj"]),
        ("post_attention_layernorm", ALL, ["mlp.gate_up_proj"]),
        ("self_attn.qkv_proj", slice(120, 150), ["self_attn.o_proj"]),
        ("mlp.gate_up_proj", slice(107, 214), ["mlp.down_proj"]),
    ],
}


@pytest.mark.parametrize("name", FOLDS)
def test_folded_scales_are_undone_exactly(name):
    case = family_case(name)
    folded = copy_of(case.model)
    folded = folded.rename(folded.with_name("folded"))
    torch.manual_seed(0)
    with edit_tensors(folded / WEIGHTS) as tensors:
        for source, rows, readers in FOLDS[name]:
            weight = tensors[f"model.layers.1.{source}.weight"][rows]
            fold = torch.empty(len(weight)).uniform_(-2, 2).exp2()
            if weight.dim() == 2:
                weight /= fold[:, None]
            else:
                offset = 1 if name == "gemma3" else 0
                weight.copy_((weight + offset) / fold - offset)
            for reader in readers:
                columns = tensors[f"model.layers.1.{reader}.weight"]
                # Three heads of o read each head of v, which is ten wide.
                by_head = reader.endswith("o_proj")
                columns *= fold.view(-1, 10).repeat_interleave(3, 0).flatten() if by_head else fold
    with serve_on(folded, case, original_model=case.model) as server:
        assert_parity(server, case)
