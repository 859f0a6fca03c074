"""A mix costs memory for the experts that its tokens go to, and not for all that the model has."""

import json
import subprocess

from support.api import prompt
from support.server import ROOT, binary, scratch_folder, serve

MIXES = 256


def test_many_mixes_on_many_experts_take_little_memory():
    model, adapters = scratch_folder(), scratch_folder()
    config = json.loads((ROOT / "bench/moe-30b/config.json").read_text())
    assert (config["num_hidden_layers"], config["num_experts"]) == (48, 128)
    config |= {"vocab_size": 256, "hidden_size": 16, "moe_intermediate_size": 16, "head_dim": 16}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    (model / "config.json").write_text(json.dumps(config))
    writing = [f"--write_adapters={adapters}", "--num_adapters=2", "--adapter_rank=1"]
    subprocess.run([binary(), "bench", f"--model={model}", *writing], check=True)

    def mixed(weight):
        request = prompt([1], max_tokens=2)
        request.adapters.add(adapter_id="synthetic-0", weight=weight)
        request.adapters.add(adapter_id="synthetic-1", weight=1)
        return request

    with serve(model, adapter_dir=adapters, random_weights=True, threads=1) as server:
        alike = server.generate(*[mixed(1)] * MIXES)
        before = server.peak_bytes()
        distinct = server.generate(*[mixed(1 + index / 8) for index in range(MIXES)])
        # Records for every expert would take 2 MB a mix.
        assert server.peak_bytes() - before < MIXES * (128 << 10)
    assert distinct[0].logprobs == alike[0].logprobs
    assert distinct[-1].logprobs != alike[0].logprobs
