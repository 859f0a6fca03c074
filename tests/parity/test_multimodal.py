"""Adapters bind to the language model of a multimodal checkpoint, however their keys spell it."""

import shutil
import subprocess

import grpc
import pytest
from peft.tuners.tuners_utils import BaseTunerLayer
from support.api import fails_with, random_tokens, scored_prompt
from support.checkpoints import ADAPTER_CONFIG, ADAPTER_WEIGHTS, edit_json, edit_tensors
from support.family_models import family_case
from support.parity import LEAST_EFFECT, Case, assert_numbers_match, assert_output_matches
from support.server import binary, scratch_folder, serve

TOKENS = random_tokens(40)
LIVE = "base_model.model.model.language_model."
RESPELLINGS = {
    "before_4_52": {
        LIVE: "base_model.model.language_model.model.",
        "base_model.model.lm_head.": "base_model.model.language_model.lm_head.",
        "base_model.model.model.vision_tower.": "base_model.model.vision_tower.",
    },
    "text_only": {LIVE: "base_model.model.model."},
}


@pytest.fixture(scope="module")
def case():
    family = family_case("gemma3_multimodal")
    return Case(family.model, shutil.copytree(family.adapter_dir, scratch_folder() / "adapters"))


@pytest.fixture(scope="module")
def server(case):
    with serve(case.model, adapter_dir=case.adapter_dir, dtype="float32") as server:
        yield server


def respelled(case, name, spelling):
    folder = shutil.copytree(case.adapter_dir / name, case.adapter_dir / f"{name}_{spelling}")
    with edit_tensors(folder / ADAPTER_WEIGHTS) as tensors:
        assert any(key.startswith(LIVE) for key in tensors)
        for key in list(tensors):
            for old, new in RESPELLINGS[spelling].items():
                if key.startswith(old):
                    tensors[new + key.removeprefix(old)] = tensors.pop(key)
    case.twins[folder.name] = name
    return folder.name


def assert_matches(server, case, name):
    request = scored_prompt(TOKENS, name)
    assert_output_matches(case, request, server.generate(request)[0])


@pytest.mark.parametrize("spelling", RESPELLINGS)
def test_every_spelling_of_the_keys_binds(server, case, spelling):
    assert_matches(server, case, respelled(case, "everything", spelling))


def test_a_config_may_keep_the_spelling_that_its_keys_have_lost(server, case):
    case.add("regex", target_modules=r"model\.language_model\..*\.(q|up)_proj")
    assert_matches(server, case, respelled(case, "regex", "before_4_52"))


def test_patterns_mean_the_paths_that_peft_saw(server, case):
    # The second pattern would match the same modules under their canonical names.
    alphas = {r"^model\.language_model\.layers\.0\..*": 20, r"^model\.layers\.1\..*": 99}
    case.add("patterns", target_modules=["q_proj", "down_proj"], alpha_pattern=alphas)
    case.add("one_layer", target_modules=["down_proj"], layers_to_transform=[1])
    for name in ["patterns", "one_layer"]:
        assert_matches(server, case, name)


def test_an_adapter_on_the_vision_tower_changes_no_text_and_check_says_so(server, case):
    folder = case.add("vision", target_modules=["fc1"], modules_to_save=["multi_modal_projector"])
    request = scored_prompt(TOKENS, "vision")
    assert_numbers_match(case, "vision", request, server.generate(request)[0])
    command = [binary(), "check", f"--model={case.model}", folder]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for tower in ["vision_tower", "multi_modal_projector"]:
        assert f"{tower}: passed over, since no text goes through it" in report


def test_a_tower_that_the_model_does_not_have_is_refused(server, case):
    folder = shutil.copytree(case.adapter_dir / "projections", case.adapter_dir / "audio")
    with edit_tensors(folder / ADAPTER_WEIGHTS) as tensors:
        for key in [key for key in tensors if "vision_tower" in key]:
            tensors[key.replace("vision_tower", "audio_tower")] = tensors.pop(key)
    with fails_with(grpc.StatusCode.INVALID_ARGUMENT, "audio_tower", "binds to no module"):
        server.generate(scored_prompt(TOKENS, "audio"))


def _as_of_peft_0_17(folder):
    with edit_json(folder / ADAPTER_CONFIG) as config:
        del config["peft_version"]


def test_lora_on_the_embedding_keeps_the_scale_that_an_old_peft_gave_it(server, case, monkeypatch):
    _as_of_peft_0_17(case.add("old", target_modules=["embed_tokens", "q_proj"], strength=4))
    today = Case(case.model, case.adapter_dir).oracle.scores(TOKENS, "old")
    # PEFT has asked its base layer for this since 0.18.
    monkeypatch.setattr(BaseTunerLayer, "_get_embed_scale", lambda _: None)
    assert_matches(server, case, "old")
    assert (case.oracle.scores(TOKENS, "old") - today).abs().mean() > LEAST_EFFECT

    _as_of_peft_0_17(case.add("old_dora", target_modules=["embed_tokens"], use_dora=True))
    with fails_with(grpc.StatusCode.INVALID_ARGUMENT, "PEFT before 0.18"):
        server.generate(scored_prompt(TOKENS, "old_dora"))
