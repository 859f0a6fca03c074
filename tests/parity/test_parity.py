"""Dense models and their adapters give the answers of transformers and PEFT."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from support.api import random_tokens, scored_prompt
from support.checkpoints import ADAPTER_CONFIG, ADAPTER_WEIGHTS, edit_json, edit_tensors
from support.dense_models import MODELS, dense_case
from support.parity import Case, assert_half_precision, assert_output_matches, assert_parity
from support.server import serve

BACKENDS = ["tuned", "reference"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", MODELS)
def test_float32(model, backend):
    case = dense_case(model)
    with serve(
        case.model, adapter_dir=case.adapter_dir, dtype="float32", backend=backend
    ) as server:
        assert server.info().backend.startswith(backend)
        assert_parity(server, case)


@pytest.mark.parametrize(
    ("model", "dtype", "backend"),
    [
        ("llama", "bfloat16", "tuned"),
        ("llama", "float16", "tuned"),
        ("llama_biased", "bfloat16", "reference"),
        ("llama_biased", "float16", "reference"),
        ("llama3_tied", "bfloat16", "tuned"),
        ("llama_aligned", "bfloat16", "tuned"),
        ("mistral", "bfloat16", "tuned"),
        ("qwen2_sliding", "bfloat16", "tuned"),
        ("qwen3", "bfloat16", "tuned"),
    ],
)
def test_half_precision(model, dtype, backend):
    case = dense_case(model)
    with serve(case.model, adapter_dir=case.adapter_dir, dtype=dtype, backend=backend) as server:
        assert server.info().dtype == dtype
        assert_half_precision(server, case, case.mixed_batch())


@pytest.mark.parametrize("backend", BACKENDS)
def test_chunked_prefill_and_decode_to_the_end_of_the_context(backend):
    case = dense_case("mistral")
    requests = [
        scored_prompt(random_tokens(201), "everything", max_tokens=0),
        scored_prompt(random_tokens(1), "projections", max_tokens=70, temperature=0.7, seed=5),
    ]
    with serve(
        case.model,
        adapter_dir=case.adapter_dir,
        dtype="float32",
        backend=backend,
        max_step_tokens=23,
    ) as server:
        outputs = server.generate(*requests)
        assert server.stats().max_step_tokens == 23
    assert [len(output.token_ids) for output in outputs] == [256 - 201, 70]
    for request, output in zip(requests, outputs, strict=True):
        assert_output_matches(case, request, output)


def test_adapters_on_the_vocabulary_carry_a_copy_of_the_base_weights():
    """Shows that `test_float32` covers that copy."""
    tensors = load_file(dense_case("llama").adapter_dir / "everything" / ADAPTER_WEIGHTS)
    assert "base_model.model.lm_head.base_layer.weight" in tensors
    assert "base_model.model.model.embed_tokens.base_layer.weight" in tensors


def test_files_as_other_releases_and_trainers_leave_them(tmp_path):
    original = dense_case("llama3_tied")
    case = Case(shutil.copytree(original.model, tmp_path / "model"))
    with edit_tensors(case.model / "model.safetensors") as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(5)

    with edit_json(case.add("old") / ADAPTER_CONFIG) as config:
        kept = ["bias", "lora_alpha", "peft_type", "r", "target_modules", "task_type"]
        old = {key: config[key] for key in kept}
        config.clear()
        config.update(old, enable_lora=None, merge_weights=False, lora_dropout=0.05)
    with edit_json(case.add("future") / ADAPTER_CONFIG) as config:
        config.update(some_new_config=None, use_some_new_method=False)
    case.add("gaussian", init_lora_weights="gaussian", lora_dropout=0.1)
    case.add("all-linear.v2", target_modules="all-linear", exclude_modules=["k_proj"])
    checkpoint = case.add("checkpoint-500")
    for name in ["optimizer.pt", "training_args.bin", "adapter_model.bin", "added_tokens.json"]:
        (checkpoint / name).write_text("{}")
    # The Hugging Face cache holds links to its files.
    weights = case.add("linked") / ADAPTER_WEIGHTS
    weights.symlink_to(shutil.move(weights, tmp_path / "blob"))

    with serve(case.model, adapter_dir=case.adapter_dir, dtype="float32") as server:
        assert_parity(server, case)
