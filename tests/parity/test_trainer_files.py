"""Adapters as trainers write them give the trainer's answer, or are refused with the mend.

Each shape follows the code that saves it: Unsloth 2026.10 with unsloth-zoo 2026.12, Axolotl 0.21,
LLaMA-Factory 0.9, ms-swift 4.6, verl 0.9 and torchtune 0.6.
"""

import json
import resource
import shutil
import subprocess

import grpc
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import save_file
from support.adapter_kinds import TRAINED, Kinds
from support.api import adapters_pb, fails_with, prompt, random_tokens, scored_prompt
from support.checkpoints import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    ATTENTION,
    edit_json,
    edit_tensors,
    save_byte_tokenizer,
    save_checkpoint,
)
from support.expert_layouts import add_repacked, grouped_by_expert
from support.moe_models import DOWN, FAMILIES, GATE_UP
from support.parity import Case, assert_numbers_match, assert_output_matches
from support.server import binary, scratch_folder, serve
from support.web import ANY_PORT, http_client

Code = grpc.StatusCode
HEAD = "base_model.model.lm_head"
GROUPED, RANK_MAJOR = "grouped_by_expert", "rank_major"


def start(case, **flags):
    return serve(case.model, adapter_dir=case.adapter_dir, dtype="float32", threads=1, **flags)


@pytest.fixture(scope="module")
def case():
    case = Kinds(save_checkpoint(scratch_folder()))
    save_byte_tokenizer(case.model)
    case.add("plain", target_modules=ATTENTION)
    case.add("saved", modules_to_save=["embed_tokens", "lm_head", "model.norm"])
    case.add("dora", target_modules=["embed_tokens", "v_proj"], use_dora=True)
    case.add("tokens", trainable_token_indices=TRAINED)
    case.add("activated", target_modules=ATTENTION, alora_invocation_tokens=[7, 8])
    return case


@pytest.fixture(scope="module")
def server(case):
    with start(case, http_address=ANY_PORT) as server:
        yield server


def copy(case, name="plain", **fields):
    """Its id says nothing, so that an error cannot seem to name a cause by repeating it."""
    folder = case.adapter_dir / f"x{len(list(case.adapter_dir.iterdir()))}"
    with edit_json(shutil.copytree(case.adapter_dir / name, folder) / ADAPTER_CONFIG) as config:
        config.update(fields)
    return folder


def assert_answers_as(server, case, folder, name):
    request = scored_prompt(case.tokens(name), folder.name)
    assert_numbers_match(case, name, request, server.generate(request)[0])


def assert_refused(server, folder, *phrases):
    with fails_with(Code.INVALID_ARGUMENT, *phrases):
        server.generate(prompt([1], folder.name))


def as_unsloth(folder):
    with edit_json(folder / ADAPTER_CONFIG) as config:
        config["auto_mapping"] = {"base_model_class": "LlamaForCausalLM", "unsloth_fixed": True}
        config["unsloth_training_method"] = "lora"


def as_ms_swift(folder):
    settings = {"lora_dtype": None, "lorap_lr_ratio": None, "lorap_emb_lr": 1e-6}
    (folder / "additional_config.json").write_text(json.dumps(settings))
    (folder / "args.json").write_text(json.dumps({"tuner_type": "lora"}))


def as_llama_factory_after_ppo(folder):
    save_file({"v_head.summary.weight": torch.ones(1, 90)}, folder / "value_head.safetensors")


def as_verl(folder):
    config = LoraConfig(r=4, lora_alpha=6, target_modules=ATTENTION).to_dict()
    config |= {"peft_type": "LORA", "target_modules": ATTENTION}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=4))


def as_torchtune(folder):
    config = {"r": 4, "lora_alpha": 6, "target_modules": ATTENTION, "peft_type": "LORA"}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    torch.save({}, folder / "adapter_model.pt")


def with_notes(folder):
    with edit_json(folder / ADAPTER_CONFIG) as config:
        config.update(trained_by="me", steps=400, lorap_emb_lr=1e-6, unsloth_reviewed=True)


@pytest.mark.parametrize(
    "rework",
    [as_unsloth, as_ms_swift, as_llama_factory_after_ppo, as_verl, as_torchtune, with_notes],
)
def test_a_trainers_folder_gives_pefts_answer(server, case, rework):
    folder = copy(case)
    rework(folder)
    assert_answers_as(server, case, folder, "plain")


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"nvfp4_merge_aware": {"start_step": 10}}, "axolotl merge-lora"),
        ({"lora_alpha": 0}, "verl"),
        ({"peft_version": "1.4.0", "lora_scaling": "cubic"}, "lora_scaling"),
        ({"share_factors": True}, "share_factors"),
        ({"invocation_string": "<|start_of_role|>certainty"}, "as alora_invocation_tokens"),
        ({"r_sum": 8}, "r_sum"),
        ({"lora_nums": 3}, "lora_nums"),
        ({"Scaling": 0.5}, "Scaling"),
        ({"layer_replication": [[0, 1], [0, 2]]}, "layer_replication"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save names lm_head"),
        ({"modules_to_save": ["input_layernorm"]}, "layers.0.input_layernorm"),
        ({"trainable_token_indices": [1]}, "trainable_tokens_delta"),
    ],
    ids=str,
)
def test_what_would_give_another_answer_is_refused(server, case, fields, phrase):
    assert_refused(server, copy(case, **fields), phrase)


def test_an_invocation_string_beside_its_tokens_is_a_note(server, case):
    folder = copy(case, "activated", invocation_string="certainty")
    request = prompt([5, 6, 7, 8, 9], folder.name)
    (expected,) = server.generate(prompt([5, 6, 7, 8, 9], "activated"))
    assert server.generate(request)[0].logprobs == expected.logprobs


def test_a_saved_module_that_this_model_lacks_is_ignored_as_peft_does(server, case):
    assert_answers_as(server, case, copy(case, modules_to_save=["score"]), "plain")


@pytest.mark.parametrize("name", ["saved", "dora", "tokens"])
@pytest.mark.parametrize("whole", [False, True], ids=["trained", "whole"])
def test_a_raw_state_dict(server, case, name, whole):
    folder, marks = copy(case, name), ("lora_", "modules_to_save", "trainable_tokens_delta")
    state = case.oracle.model(name).state_dict()
    kept = {k: v.clone() for k, v in state.items() if whole or any(mark in k for mark in marks)}
    assert any(".default" in key for key in kept)
    save_file(kept, folder / ADAPTER_WEIGHTS)
    assert_answers_as(server, case, folder, name)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", ""),
        ("base_model.", "module._orig_mod.base_model."),
        (".self_attn.", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn."),
        (".weight", ".policy.weight"),
    ],
)
def test_keys_of_a_wrapped_model(server, case, old, new):
    folder = copy(case)
    with edit_tensors(folder / ADAPTER_WEIGHTS) as tensors:
        for key in list(tensors):
            tensors[key.replace(old, new)] = tensors.pop(key)
    assert_answers_as(server, case, folder, "plain")


def test_a_state_dict_of_two_adapters_is_refused(server, case):
    folder = copy(case)
    with edit_tensors(folder / ADAPTER_WEIGHTS) as tensors:
        for key in list(tensors):
            name = "policy" if "q_proj" in key else "ref"
            tensors[key.replace(".weight", f".{name}.weight")] = tensors.pop(key)
    assert_refused(server, folder, "another adapter")


@pytest.mark.parametrize(("shape", "phrase"), [([0], "ZeRO-3"), ([0, 90], "ZeRO-3"), ([99], "99")])
def test_a_table_that_was_not_gathered_is_named(server, case, shape, phrase):
    folder = copy(case, "dora", modules_to_save=["lm_head"])
    with edit_tensors(folder / ADAPTER_WEIGHTS) as tensors:
        for key in [key for key in tensors if "lm_head" in key or "base_layer" in key]:
            del tensors[key]
        tensors[f"{HEAD}.weight"] = torch.zeros(shape)
    assert_refused(server, folder, f"{HEAD}.weight", phrase)


def test_an_output_folder_names_its_checkpoints(server, case):
    inside = ["checkpoint-8", "checkpoint-12", "global_step_3/actor/lora_adapter"]
    for name in inside:
        shutil.copytree(case.adapter_dir / "plain", case.adapter_dir / "runs" / "sft" / name)
    with fails_with(Code.NOT_FOUND, "runs/sft", ", ".join(inside)):
        server.load("tuned", path="runs/sft")
    assert server.load("tuned", path="runs/sft/checkpoint-12").digest


def test_another_base_is_named_by_check_the_list_and_the_log(server, case):
    def check(folder):
        command = [binary(), "check", f"--model={case.model}", folder]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    folder = copy(case, base_model_name_or_path="acme/cousin")
    assert server.load("plain").other_base_model == ""
    assert "trained on" not in check(case.adapter_dir / "plain")
    assert_answers_as(server, case, folder, "plain")
    assert "trained on acme/cousin" in check(folder)
    assert server.list_adapters()[folder.name].other_base_model == "acme/cousin"
    server.process.wait_for_log(f'"{folder.name}" was trained on acme/cousin')
    with http_client(server.process) as http:
        card = http.get(f"/v1/models/{folder.name}").json()
    assert card["other_base_model"] == "acme/cousin"
    assert card["digest"] == server.list_adapters()[folder.name].digest


def test_the_digest_covers_what_decides_the_prompt_and_the_end(server, case):
    files = {
        "generation_config.json": json.dumps({"eos_token_id": 7}),
        "tokenizer_config.json": json.dumps({"eos_token": "aa"}),
        "added_tokens.json": json.dumps({"<tool>": 307}),
        "chat_template.jinja": "{{ messages[0].content }}!",
        "chat_template.json": json.dumps({"chat_template": "{{ messages[0].content }}?"}),
        "README.md": "Changes nothing.",
    }
    digests = []
    for name, text in files.items():
        folder = copy(case)
        (folder / name).write_text(text)
        digests.append(server.load(folder.name).digest)
    assert len(set(digests)) == len(files)
    assert digests[-1] == server.load(copy(case).name).digest


def test_a_lack_of_descriptors_is_named_and_passes(server, case):
    folder, pid = copy(case), server.process.popen.pid
    server.info()  # Opens the connection.
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with fails_with(Code.UNAVAILABLE, "no file descriptor is free"):
            server.load(folder.name)
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert_answers_as(server, case, folder, "plain")


def expert_case(family):
    case = Case(save_checkpoint(scratch_folder(), **FAMILIES[family]))
    case.add("peft", target_modules=[], target_parameters=[GATE_UP, DOWN])
    return case


def assert_all_match(server, case):
    requests = [scored_prompt(random_tokens(20), name) for name in case.adapters]
    for request, output in zip(requests, server.generate(*requests), strict=True):
        assert_output_matches(case, request, output)


def unchanged(a, b):
    return a.flatten(0, 1), b.flatten(1)


def unsloth_mark(gate_up, down):
    layouts = {"gate_up_proj": gate_up, "down_proj": down}
    entries = {name: {"lora_B_layout": value, "num_experts": 8} for name, value in layouts.items()}
    detail = {"lora_A_layout": GROUPED, "parameters": entries}
    flat = {"lora_B_layout": down} if gate_up == down else {}
    return {"unsloth_fused_expert_lora": detail | flat} | flat


OLD_UNSLOTH = {"auto_mapping": {"unsloth_fixed": True}}


def test_unsloths_expert_layouts():
    def only_down_grouped(a, b):
        return (grouped_by_expert if a.shape[2] == 37 else unchanged)(a, b)

    def grouped_in_3d(a, b):
        return a.flatten(0, 1), b.transpose(1, 2)

    case = expert_case("qwen3_moe")
    today, grouped = unsloth_mark(RANK_MAJOR, RANK_MAJOR), unsloth_mark(GROUPED, GROUPED)
    for name, (repacking, fields) in {
        "today": (unchanged, OLD_UNSLOTH | today),
        "in_auto_mapping": (unchanged, {"auto_mapping": {"unsloth_fixed": True} | today}),
        "grouped": (grouped_by_expert, OLD_UNSLOTH | grouped),
        "in_3d": (grouped_in_3d, OLD_UNSLOTH | grouped),
        "each_its_own": (only_down_grouped, OLD_UNSLOTH | unsloth_mark(RANK_MAJOR, GROUPED)),
        "old": (grouped_by_expert, OLD_UNSLOTH),
    }.items():
        add_repacked(case, name, "peft", repacking, **fields)
    with start(case) as server:
        assert_all_match(server, case)
        assert_refused(server, copy(case, "peft", **unsloth_mark("mixed", GROUPED)), "mixed")


def test_an_old_unsloth_file_of_another_family_needs_its_layout():
    case = expert_case("qwen2_moe")
    add_repacked(case, "old", "peft", unchanged, **OLD_UNSLOTH)
    with start(case) as server:
        assert_refused(server, case.adapter_dir / "old", "Unsloth", "--expert_lora_layout")
        server.load("old", expert_layout=adapters_pb.EXPERT_LORA_LAYOUT_RANK_MAJOR)
        assert_all_match(server, case)
