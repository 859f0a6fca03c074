"""A model or flag that cannot be served exactly is refused at start, by name."""

import os
import shutil
import subprocess

import pytest
import torch
from support.checkpoints import edit_json, edit_tensors, save_checkpoint
from support.damage import DAMAGE
from support.dense_models import dense_case
from support.server import binary, refusal, scratch_folder, serve


@pytest.fixture
def model():
    # Not under tmp_path, whose name holds the words that the tests look for.
    return shutil.copytree(dense_case("llama").model, scratch_folder() / "model")


@pytest.mark.parametrize("family", ["gemma", "helium"])
def test_architecture_whose_tensors_look_like_llama(family):
    assert family in refusal(save_checkpoint(scratch_folder(), family, head_dim=10)).lower()


@pytest.mark.parametrize(
    ("field", "value", "phrase"),
    [
        ("architectures", ["LlamaForSequenceClassification"], "LlamaForSequenceClassification"),
        ("hidden_act", "gelu", "gelu"),
        ("rope_parameters", {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2}, "dynamic"),
        ("quantization_config", {"quant_method": "bitsandbytes"}, "quantization_config"),
        ("num_key_value_heads", 4, "num_key_value_heads"),
        ("num_attention_heads", 0, "num_attention_heads"),
        ("hidden_size", "wide", "hidden_size"),
        ("intermediate_size", 108, "mlp."),
        ("num_hidden_layers", 3, "layers.2"),
        ("num_hidden_layers", 1, "layers.1"),
    ],
    ids=str,
)
def test_setting(model, field, value, phrase):
    with edit_json(model / "config.json") as config:
        config[field] = value
    assert phrase in refusal(model)


@pytest.mark.parametrize("name", ["missing", "cut_in_data", "lying_shape", "lfs_pointer", "nan"])
def test_damaged_weights(model, name):
    damage, phrase = DAMAGE[name]
    damage(model / "model.safetensors")
    assert phrase in refusal(model)


def test_tensor_that_the_config_does_not_explain(model):
    name = "model.layers.0.self_attn.o_proj.bias"
    with edit_tensors(model / "model.safetensors") as tensors:
        tensors[name] = torch.ones(90)
    assert name in refusal(model)


def test_missing_shard(tmp_path):
    model = shutil.copytree(dense_case("llama_yarn_sharded").model, tmp_path / "model")
    shard = sorted(model.glob("model-*.safetensors"))[1]
    shard.unlink()
    assert shard.name in refusal(model)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("dtype", "float8"),
        ("backend", "fastest"),
        ("device", "abacus"),
        ("threads", -1),
        ("threads", 1_000_000),
        ("max_step_tokens", -1),
        ("kv_cache_bytes", 100),
        ("kv_cache_bytes", "lots"),
        ("kv_cache_dtype", "int8"),
    ],
)
def test_flag(model, flag, value):
    assert flag in refusal(model, **{flag: value})


def test_missing_adapter_dir(model):
    assert "nowhere" in refusal(model, adapter_dir=model / "nowhere")


def test_address_in_use(model):
    with serve(model) as server:
        assert server.address in refusal(model, grpc_address=server.address)


def test_gpu_driver_that_is_too_old(model, tmp_path):
    if b"libtorch_cuda" not in binary().read_bytes():
        pytest.skip("needs `./run build --config=cuda`, but no GPU")
    subprocess.run(
        [os.environ["CC"], "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"],
        input=b"int cuDriverGetVersion(int* version) { *version = 11040; return 0; }",
        check=True,
    )
    env = {"LD_LIBRARY_PATH": tmp_path}
    assert "the driver has CUDA 11.4" in refusal(model, env)
    with serve(model, env, device="cpu") as server:
        assert "device cpu" in server.process.log
