"""A bad request or adapter gets a status that names the cause, and harms no other request."""

import math
import shutil

import grpc
import pytest
import torch
from safetensors.torch import load_file
from support.api import fails_with, pb, prompt
from support.checkpoints import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    edit_json,
    edit_tensors,
    save_adapter,
    save_byte_tokenizer,
    save_checkpoint,
)
from support.damage import DAMAGE
from support.endless import LONG_CONTEXT, bystander
from support.parity import Case
from support.server import scratch_folder, serve

INVALID = grpc.StatusCode.INVALID_ARGUMENT
LAYERS = "base_model.model.model.layers"
Q_PROJ = f"{LAYERS}.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def case():
    case = Case(save_checkpoint(scratch_folder(), max_position_embeddings=LONG_CONTEXT))
    save_byte_tokenizer(case.model)
    case.add("good")
    return case


@pytest.fixture(scope="module")
def server(case):
    with serve(case.model, adapter_dir=case.adapter_dir, dtype="float32", threads=1) as server:
        yield server


@pytest.fixture
def folder(case):
    """Where a test puts its own adapter."""
    # Not named after the test, or an error that only repeats the id would seem to name the cause.
    return case.adapter_dir / f"a{len(list(case.adapter_dir.iterdir()))}"


@pytest.fixture
def copy(case, folder):
    return shutil.copytree(case.adapter_dir / "good", folder)


def assert_refused(server, request, code, *phrases):
    with bystander(server, "good"), fails_with(code, "prompts[1]", *phrases):
        server.generate(prompt([1, 2], "good"), request)


def assert_adapter_refused(server, folder, *phrases):
    assert_refused(server, prompt([1, 2], folder.name), INVALID, *phrases)


BAD_PROMPTS = {
    "token_past_vocabulary": (prompt([1, 307]), "token_ids", "307"),
    "negative_token": (prompt([-1]), "token_ids", "-1"),
    "empty": (prompt([]), "empty"),
    "ids_and_text": (pb.Prompt(token_ids=[1], text="a"), "token_ids", "text"),
    "too_many_ids": (prompt([1] * (LONG_CONTEXT + 1)), str(LONG_CONTEXT)),
    "no_room_for_output": (prompt([1] * LONG_CONTEXT, max_tokens=0), str(LONG_CONTEXT)),
    "too_much_text": (prompt("z" * (LONG_CONTEXT + 1)), str(LONG_CONTEXT)),
    **{
        f"{field}={value}": (prompt([1], **{field: value}), field)
        for field, values in {
            "temperature": [math.nan, math.inf, -1],
            "top_p": [math.nan, 1.5, -0.1],
            "min_p": [math.nan, 1.5],
            "top_k": [-2],
            "max_tokens": [-1],
            "top_logprobs": [-1, 2**31 - 1],
            "stop": [[""]],
            "stop_token_ids": [[307]],
        }.items()
        for value in values
    },
}


@pytest.mark.parametrize("name", BAD_PROMPTS)
def test_bad_prompt(server, name):
    request, *phrases = BAD_PROMPTS[name]
    assert_refused(server, request, INVALID, *phrases)


def test_call_without_prompts(server):
    with bystander(server), fails_with(INVALID, "prompts"):
        server.generate()


def test_detokenizing_a_token_outside_the_vocabulary(server):
    with bystander(server), fails_with(INVALID, "token_ids"):
        server.stub.Detokenize(pb.DetokenizeRequest(token_ids=[1, 307]))


def test_no_part_of_a_refused_call_runs(server):
    steps = server.stats().steps
    with fails_with(grpc.StatusCode.NOT_FOUND, "prompts[1]"):
        next(server.stream(prompt([1], "good"), prompt([1], "nobody")))
    assert server.stats().steps == steps


def test_unknown_adapter(server):
    assert_refused(server, prompt([1], "nobody"), grpc.StatusCode.NOT_FOUND, "nobody")


@pytest.mark.parametrize(
    "pattern",
    ["../x", "..", ".", "../{dir.name}/good", "{dir}/good", "good/../good", "good\0", "x" * 5000],
    ids=lambda pattern: repr(pattern[:20]),
)
def test_adapter_id_that_is_no_plain_name(server, case, pattern):
    assert_refused(server, prompt([1], pattern.format(dir=case.adapter_dir)), INVALID, "adapter_id")


def test_control_characters_reach_neither_errors_nor_the_log(server, copy):
    with edit_json(copy / ADAPTER_CONFIG) as config:
        config["\x1b[2J" + "x" * 100_000] = True
    for adapter in [copy.name, "\x1b[2J"]:
        with pytest.raises(grpc.RpcError) as caught:
            server.generate(prompt("a private prompt", adapter))
        assert caught.value.code() == INVALID
        assert caught.value.details().isprintable()
        assert len(caught.value.details()) < 1000
    assert "\x1b" not in server.process.log
    assert "private" not in server.process.log


@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_weights(server, copy, name):
    damage, phrase = DAMAGE[name]
    damage(copy / ADAPTER_WEIGHTS)
    assert_adapter_refused(server, copy, phrase)


def test_a_repaired_adapter_loads(server, case, copy):
    (copy / ADAPTER_WEIGHTS).write_bytes(b"")
    assert_adapter_refused(server, copy, ADAPTER_WEIGHTS)
    shutil.copy(case.adapter_dir / "good" / ADAPTER_WEIGHTS, copy)
    assert server.generate(prompt([1], copy.name)) == server.generate(prompt([1], "good"))


def test_a_loaded_adapter_does_not_depend_on_its_files(server, copy):
    with bystander(server, copy.name):
        (copy / ADAPTER_WEIGHTS).write_bytes(b"")


@pytest.mark.parametrize("text", ["", '{"r": 4', "[]", "[" * 100_000], ids=lambda text: text[:9])
def test_config_that_is_no_json_object(server, copy, text):
    (copy / ADAPTER_CONFIG).write_text(text)
    assert_adapter_refused(server, copy, ADAPTER_CONFIG)


@pytest.mark.parametrize(
    ("field", "value", "phrase"),
    [
        ("peft_type", "IA3", "peft_type"),
        ("use_a_method_of_next_year", True, "use_a_method_of_next_year"),
        ("next_year_config", {"size": 3}, "next_year_config"),
        ("layer_replication", [[0, 2], [1, 2]], "layer_replication"),
        ("use_qalora", True, "use_qalora"),
        ("init_lora_weights", "olora", "olora"),
        ("init_lora_weights", "astra", "astra"),
        ("init_lora_weights", "pissa_niter_4", "pissa"),
        ("lora_alpha", "six", "lora_alpha"),
        ("rank_pattern", {"(": 4}, "rank_pattern"),
        ("r", 8, "rank"),
        ("rank_pattern", {"v_proj": 2}, "v_proj"),
    ],
    ids=str,
)
def test_config_that_cannot_be_applied(server, copy, field, value, phrase):
    with edit_json(copy / ADAPTER_CONFIG) as config:
        config[field] = value
    assert_adapter_refused(server, copy, phrase)


def test_adapter_whose_start_changed_the_base(server, case, folder):
    save_adapter(case.model, folder, init_lora_weights="pissa")
    assert_adapter_refused(server, folder, "pissa")


def test_pickled_weights(server, copy):
    torch.save(load_file(copy / ADAPTER_WEIGHTS), copy / "adapter_model.bin")
    (copy / ADAPTER_WEIGHTS).unlink()
    assert_adapter_refused(server, copy, "adapter_model.bin", "safetensors")


@pytest.mark.parametrize(
    "name",
    [
        f"{Q_PROJ}.lora_magnitude_vector",
        f"{Q_PROJ}.lora_B.bias",
        f"{Q_PROJ}.base_layer.bias",
        "base_model.model.model.no_such_norm.weight",
        "v_head.summary.weight",
    ],
)
def test_stray_tensor(server, copy, name):
    with edit_tensors(copy / ADAPTER_WEIGHTS) as tensors:
        tensors[name] = torch.ones(90)
    assert_adapter_refused(server, copy, name.removeprefix("base_model.model."))


@pytest.mark.parametrize("half", ["lora_A", "lora_B"])
def test_missing_half_of_a_pair(server, copy, half):
    with edit_tensors(copy / ADAPTER_WEIGHTS) as tensors:
        del tensors[f"{Q_PROJ}.{half}.weight"]
    assert_adapter_refused(server, copy, "layers.0.self_attn.q_proj")


def test_tensors_that_bind_to_no_module(server, copy):
    with edit_tensors(copy / ADAPTER_WEIGHTS) as tensors:
        for name in list(tensors):
            tensors[name.replace(".layers.", ".decoder.layers.")] = tensors.pop(name)
    assert_adapter_refused(server, copy, "decoder")


def test_no_tensors(server, copy):
    with edit_tensors(copy / ADAPTER_WEIGHTS) as tensors:
        tensors.clear()
    assert_adapter_refused(server, copy, "no ", "tensor")


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ({"hidden_size": 108}, "108"),
        ({"num_key_value_heads": 9}, "self_attn"),
        ({"num_hidden_layers": 3}, "layers.2"),
    ],
    ids=str,
)
def test_adapter_for_another_base(server, folder, tmp_path, config, phrase):
    save_adapter(save_checkpoint(tmp_path, **config), folder)
    assert_adapter_refused(server, folder, phrase)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "top_p": 0.5, "top_logprobs": 3}])
def test_overflow_fails_only_its_own_call(server, copy, sampling):
    with edit_tensors(copy / ADAPTER_WEIGHTS) as tensors:
        for name in tensors:
            tensors[name] *= 1e30
    # The KV blocks that it fills with NaN go to the next call.
    short = prompt([1, 2, 3], "good")
    expected = server.generate(short)
    with bystander(server, "good"), fails_with(INVALID, "finite"):
        server.generate(prompt([1] * 100, copy.name, **sampling))
    with fails_with(INVALID, "finite"):
        server.generate(prompt([1] * 100, copy.name, **sampling))
    assert server.generate(short) == expected
