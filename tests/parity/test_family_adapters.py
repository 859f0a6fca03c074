"""Adapters on recurrent layers, latent attention, second embeddings and other kinds of experts."""

import functools
import shutil
import subprocess
from contextlib import ExitStack

import grpc
import pytest
import torch
from support.adapter_kinds import ENLARGED, INVOCATION, merged, mix
from support.api import fails_with, prompt, random_tokens, scored_prompt
from support.checkpoints import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    edit_json,
    edit_tensors,
    save_checkpoint,
)
from support.dense_models import VOCABULARY
from support.expert_layouts import add_repacked, grouped_by_expert, transposed
from support.family_kinds import BASES, EXPERTS, SECOND_TABLE, FamilyKinds, family_kinds
from support.family_models import FAMILIES
from support.parity import LEAST_EFFECT, Case, assert_numbers_match, assert_output_matches
from support.server import binary, scratch_folder, serve

INVALID = grpc.StatusCode.INVALID_ARGUMENT
TOKENS = random_tokens(40)


@pytest.fixture(scope="module")
def server_of():
    with ExitStack() as stack:

        @functools.cache
        def start(base, **flags):
            case = family_kinds(base)
            flags = {"adapter_dir": case.adapter_dir, "dtype": "float32", "threads": 1} | flags
            return stack.enter_context(serve(case.model, **flags))

        yield start


def beside(base):
    """Adapters for a running server that stay out of the batch of all kinds."""
    case = family_kinds(base)
    return FamilyKinds(case.model, case.adapter_dir)


def assert_matches(server, case, name):
    request = scored_prompt(TOKENS, name)
    assert_output_matches(case, request, server.generate(request)[0])


@pytest.mark.parametrize(
    ("base", "flags"),
    [
        *((base, flags) for base in BASES for flags in ({}, {"tensor_parallel": 2})),
        ("gpt_oss", {"tensor_parallel": 2, "expert_parallel": True}),
        ("deepseek_v3", {"backend": "reference"}),
    ],
    ids=str,
)
def test_all_kinds_share_a_batch(server_of, base, flags):
    case = family_kinds(base)
    requests = case.mixed_batch()
    for request, output in zip(requests, server_of(base, **flags).generate(*requests), strict=True):
        assert_numbers_match(case, request.adapter_id, request, output)


@pytest.mark.parametrize("base", BASES)
def test_each_kind_matters(base):
    case = family_kinds(base)
    for name in case.adapters:
        tokens = case.tokens(name)
        effect = case.effects.get(name)
        if not any(kind in name for kind in ("dora", "bias", "saved", "tokens")):
            effect = (case.oracle.scores(tokens, name) - case.oracle.scores(tokens)).abs().mean()
        assert effect > LEAST_EFFECT, name


@pytest.mark.parametrize(
    ("base", "weights"),
    [
        ("deepseek_v3", {"plain": 0.7, "all_linear": -0.5}),
        ("gpt_oss", {"plain": 0.7, "down_only": -0.5, "one_layer": 1.2}),
    ],
    ids=str,
)
def test_mix(server_of, base, weights):
    case, request = family_kinds(base), mix(TOKENS, **weights)
    case.oracle.use("mix", merged(case, weights))
    (output,) = server_of(base, tensor_parallel=2).generate(request)
    assert_numbers_match(case, "mix", request, output)


def test_the_heads_of_kv_b_proj_share_its_a(server_of):
    server, rank = server_of("deepseek_v3", backend="reference"), 256
    folder = beside("deepseek_v3").add("wide", r=rank, target_modules=["kv_b_proj"])
    before = server.stats().loaded_adapter_bytes
    server.generate(prompt([1], folder.name))
    # Each of two layers has five heads with 11 + 13 rows of B, and A, of 21 columns, in two forms.
    needed = 2 * 4 * rank * (5 * (11 + 13) + 2 * 21)
    assert needed <= server.stats().loaded_adapter_bytes - before < 1.02 * needed


UNSLOTH_MARK = {"lora_B_layout": "grouped_by_expert"}


@pytest.mark.parametrize(
    ("twin", "repacking", "fields"),
    [
        # Only the version tells how a lone square pair lies.
        ("down_only", None, {"peft_version": None}),
        ("down_only", None, {"peft_version": "0.18.1"}),
        ("down_only", transposed, {"peft_version": "0.19.0"}),
        # Another pair overrules it. These are PEFT's layouts beside transformers 4.
        ("plain", None, {"peft_version": "0.19.0"}),
        ("plain", transposed, {}),
        ("plain", grouped_by_expert, UNSLOTH_MARK),
    ],
)
def test_layouts_of_transposed_stacks(server_of, twin, repacking, fields):
    case = beside("gpt_oss")
    name = f"x{len(list(case.adapter_dir.iterdir()))}"
    as_it_is = lambda a, b: (a.flatten(0, 1), b.flatten(1))  # noqa: E731
    add_repacked(case, name, twin, repacking or as_it_is, **fields)
    assert_matches(server_of("gpt_oss"), case, name)


@pytest.mark.parametrize(
    ("base", "options", "phrases"),
    [
        ("qwen3_5", {"modules_to_save": ["linear_attn"]}, ["A_log", "differs from the base's"]),
        ("qwen3_5", {"modules_to_save": ["conv1d"]}, ["conv1d.weight", "differs"]),
        ("qwen3_5", {"target_modules": ["conv1d"], "r": 144}, ["conv1d", "no linear layer's"]),
        (
            "gemma4_layer_inputs",
            {"vocabulary": ENLARGED, "modules_to_save": VOCABULARY},
            ["enlarges", SECOND_TABLE],
        ),
        ("gpt_oss", {"modules_to_save": ["experts"]}, ["experts.down_proj", "not supported"]),
    ],
    ids=str,
)
def test_what_cannot_be_applied_is_refused(server_of, base, options, phrases):
    case = beside(base)
    folder = case.add(f"x{len(list(case.adapter_dir.iterdir()))}", **options)
    with fails_with(INVALID, *phrases):
        server_of(base).generate(prompt([1], folder.name))


def test_activated_lora_on_kv_b_proj_is_refused(server_of):
    adapters = family_kinds("deepseek_v3").adapter_dir
    folder = shutil.copytree(adapters / "plain", adapters / "activated_expansion")
    with edit_json(folder / ADAPTER_CONFIG) as config:
        config["alora_invocation_tokens"] = INVOCATION
    with fails_with(INVALID, "alora_invocation_tokens", "kv_b_proj"):
        server_of("deepseek_v3").generate(prompt([1], folder.name))


def test_constants_that_equal_the_bases_pass(server_of):
    case = beside("qwen3_5")
    folder = Case.add(case, "untrained", target_modules=["q_proj"], modules_to_save=["linear_attn"])
    with edit_tensors(folder / ADAPTER_WEIGHTS) as tensors:
        assert sum(key.endswith(("A_log", "dt_bias", "conv1d.weight")) for key in tensors) == 6
    assert_matches(server_of("qwen3_5"), case, "untrained")


@pytest.mark.parametrize(
    ("base", "lost"),
    [
        ("gemma4_experts", "router.scale"),
        ("gemma4_experts", "per_expert_scale"),
        ("deepseek_v3", "e_score_correction_bias"),
    ],
)
def test_a_saved_router_must_be_whole(server_of, base, lost):
    adapters = family_kinds(base).adapter_dir
    folder = shutil.copytree(adapters / "saved_router", adapters / f"without_{lost}")
    with edit_tensors(folder / ADAPTER_WEIGHTS) as tensors:
        del tensors[next(key for key in tensors if key.endswith(lost))]
    with fails_with(INVALID, "modules_to_save names", lost):
        server_of(base).generate(prompt([1], folder.name))


def test_a_module_and_its_parts_together_are_refused(server_of):
    adapters = family_kinds("qwen3_5").adapter_dir
    folder = shutil.copytree(adapters / "tinker", adapters / "both")
    whole = "base_model.model.model.language_model.layers.2.linear_attn.in_proj_qkv"
    with edit_tensors(folder / ADAPTER_WEIGHTS) as tensors:
        tensors[f"{whole}.lora_A.weight"] = torch.ones(3, 90)
        tensors[f"{whole}.lora_B.weight"] = torch.ones(144, 3)
    with edit_json(folder / ADAPTER_CONFIG) as config:
        config["target_modules"].append("in_proj_qkv")
    with fails_with(INVALID, "in_proj_qkv", "in_proj_k;"):
        server_of("qwen3_5").generate(prompt([1], folder.name))


def text_part_of(case):
    """The same language model, as the text-only class saves it."""
    whole = case.oracle.model()

    def take_weights(model):
        model.model.load_state_dict(whole.model.language_model.state_dict())
        model.lm_head.load_state_dict(whole.lm_head.state_dict())

    settings = whole.config.text_config.to_dict()
    settings["tie_word_embeddings"] = whole.config.tie_word_embeddings
    return Case(save_checkpoint(scratch_folder(), edit=take_weights, **settings), case.adapter_dir)


@pytest.mark.parametrize(
    ("family", "towers", "options"),
    [
        ("qwen3_5_moe_multimodal", ["visual"], EXPERTS),
        ("gemma4_multimodal", ["vision_tower", "audio_tower"], {}),
    ],
)
def test_either_class_binds_on_either_checkpoint(family, towers, options):
    whole = Case(save_checkpoint(scratch_folder(), **FAMILIES[family]))
    text = text_part_of(whole)
    # Each pattern matches under one spelling alone.
    patterns = {
        "rank_pattern": {r"^model\.language_model\.layers\.0\..*_proj": 2},
        "alpha_pattern": {r"^model\.layers\.1\..*": 20},
    }
    for case, name in [(whole, "from_whole"), (text, "from_text")]:
        case.add(name, target_modules="all-linear", **patterns, **options)
    for served in (whole, text):
        with serve(served.model, adapter_dir=served.adapter_dir, dtype="float32") as server:
            assert_matches(server, whole, "from_whole")
            assert_matches(server, text, "from_text")
    command = [binary(), "check", f"--model={whole.model}", whole.adapter_dir / "from_whole"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(f"{tower}: passed over" in report for tower in towers), report


@pytest.mark.parametrize(
    ("base", "tower", "module"),
    [
        # An early transformers gave these to the layers that read another's KV too.
        ("gemma4_layer_inputs", "layers.4.self_attn.k_proj", "layers.4.self_attn.k_proj"),
        ("deepseek_v3", "layers.2", "layers.2.self_attn.kv_b_proj"),
    ],
)
def test_pairs_that_no_text_goes_through_are_passed_over(server_of, base, tower, module):
    case = family_kinds(base)
    folder = shutil.copytree(case.adapter_dir / "plain", case.adapter_dir / "left_over")
    with edit_tensors(folder / ADAPTER_WEIGHTS) as tensors:
        for half in "AB":
            tensors[f"base_model.model.model.{module}.lora_{half}.weight"] = torch.ones(4, 4)
    case.twins[folder.name] = "plain"
    assert_matches(server_of(base), case, folder.name)
    command = [binary(), "check", f"--model={case.model}", folder]
    assert f"{tower}: passed over" in subprocess.run(command, capture_output=True, text=True).stdout
