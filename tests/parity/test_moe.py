"""Mixture-of-experts models and their adapters, on one rank."""

import shutil

import grpc
import pytest
import torch
from safetensors.torch import load_file
from support import same_bits
from support.api import fails_with, prompt
from support.checkpoints import ADAPTER_CONFIG, ADAPTER_WEIGHTS, edit_json, edit_tensors
from support.expert_layouts import add_repacked, grouped_by_expert
from support.moe_models import FAMILIES, VARIANTS, fused_checkpoint, moe_case
from support.parity import Case, assert_half_precision, assert_parity
from support.server import refusal, scratch_folder, serve

LAYER = "base_model.model.model.layers.0"


@pytest.mark.parametrize("backend", ["tuned", "reference"])
@pytest.mark.parametrize("model", FAMILIES | VARIANTS)
def test_float32(model, backend):
    case = moe_case(model)
    with serve(
        case.model, adapter_dir=case.adapter_dir, dtype="float32", backend=backend
    ) as server:
        assert_parity(server, case)


@pytest.mark.parametrize("model", FAMILIES)
def test_fused_checkpoint(model):
    case, fused = moe_case(model), fused_checkpoint(model)
    assert any(name.endswith("gate_up_proj") for name in load_file(fused / "model.safetensors"))
    with serve(fused, adapter_dir=case.adapter_dir, dtype="float32") as server:
        assert_parity(server, case)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(dtype):
    case = moe_case("all_experts")
    with serve(case.model, adapter_dir=case.adapter_dir, dtype=dtype) as server:
        assert_half_precision(server, case, case.mixed_batch())


@pytest.mark.parametrize(("model", "expected"), [("last_expert", {3}), ("mixtral", set(range(8)))])
def test_the_test_models_route_as_intended(model, expected):
    case = moe_case(model)
    for request in case.mixed_batch()[:3]:
        with torch.no_grad():
            result = case.oracle.model(request.adapter_id)(
                input_ids=torch.tensor([list(request.token_ids)]), output_router_logits=True
            )
        assert set(torch.cat(result.router_logits).argmax(-1).tolist()) == expected


def test_unmarked_unsloth_adapter_needs_the_flag():
    original = moe_case("qwen3_moe")
    case = Case(original.model)
    shutil.copytree(original.adapter_dir / "everything", case.adapter_dir / "everything")
    add_repacked(case, "unmarked", "everything", grouped_by_expert)
    with serve(
        case.model,
        adapter_dir=case.adapter_dir,
        dtype="float32",
        expert_lora_layout="grouped_by_expert",
    ) as server:
        assert_parity(server, case)


@pytest.mark.parametrize(("model", "dtype"), [("qwen2_moe", "float32"), ("mixtral", "bfloat16")])
def test_same_bits(model, dtype):
    case = moe_case(model)
    flags = {"adapter_dir": case.adapter_dir, "dtype": dtype}
    batch = same_bits.batch("all_linear", "attention")
    folder = same_bits.preemptible(case.model)
    with serve(folder, threads=1, **flags) as server:
        expected = same_bits.alone(server, batch)
        assert server.generate(*batch) == expected
        tight = same_bits.tight_kv_cache_bytes(server)
    with serve(
        folder, threads=3, max_step_tokens=29, kv_cache_bytes=tight, speculate="off", **flags
    ) as server:
        assert server.generate(*batch) == expected
        assert server.stats().preemptions > 0


def test_bad_expert_adapters_harm_no_other_request():
    case, adapters = moe_case("mixtral"), scratch_folder()
    for name, source in {"a": "experts", "b": "pairs", "c": "everything", "d": "old"}.items():
        shutil.copytree(case.adapter_dir / source, adapters / name)
    with edit_json(adapters / "a" / ADAPTER_CONFIG) as config:
        config["lora_B_layout"] = "diagonal"
    with edit_tensors(adapters / "b" / ADAPTER_WEIGHTS) as tensors:
        for name in [name for name in tensors if ".experts.7." in name]:
            tensors[name.replace(".experts.7.", ".experts.8.")] = tensors.pop(name)
    # Routing must survive logits that are not finite.
    with edit_tensors(adapters / "c" / ADAPTER_WEIGHTS) as tensors:
        for half in ["lora_A", "lora_B"]:
            tensors[f"{LAYER}.mlp.gate.{half}.weight"] *= 1e30
    shutil.copytree(moe_case("three_experts").adapter_dir / "experts", adapters / "e")

    errors = {"a": "lora_B_layout", "b": "experts.8", "c": "finite", "e": "mlp.experts"}
    with serve(case.model, adapter_dir=adapters, dtype="float32") as server:
        expected = server.generate(prompt([1, 2, 3], "d"))
        for name, phrase in errors.items():
            with fails_with(grpc.StatusCode.INVALID_ARGUMENT, phrase):
                server.generate(prompt([1, 2, 3], name))
            assert server.generate(prompt([1, 2, 3], "d")) == expected


def test_checkpoint_that_cannot_route():
    model = shutil.copytree(moe_case("three_experts").model, scratch_folder() / "model")
    with edit_tensors(model / "model.safetensors") as tensors:
        del tensors["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    assert "experts.2." in refusal(model)
    with edit_json(model / "config.json") as config:
        config["num_experts_per_tok"] = 4
    assert "num_experts_per_tok" in refusal(model)
