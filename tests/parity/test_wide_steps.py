"""In a step that is wide enough, threads share all work between the kernels, and change no bit."""

import json

import pytest
from support.api import random_tokens, scored_prompt
from support.server import scratch_folder, serve

# It has latent attention, a dense layer, and one of experts with a shared expert.
CONFIG = {
    "model_type": "deepseek_v3",
    "vocab_size": 2001,
    "hidden_size": 512,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "q_lora_rank": 32,
    "moe_intermediate_size": 32,
    "num_local_experts": 16,
}


@pytest.mark.parametrize("dispatch", ["replicated", "all_to_all"])
def test_threads_change_no_bit(dispatch):
    folder = scratch_folder()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    flags = {"tensor_parallel": 2, "expert_parallel": True, "expert_dispatch": dispatch}

    def logprobs(threads):
        with serve(folder, random_weights=True, threads=threads, **flags) as server:
            (output,) = server.generate(scored_prompt(random_tokens(401), max_tokens=1))
        return list(output.prompt_logprobs)

    alone = logprobs(2)
    assert len({value for value in alone if value < 0}) > 300
    assert logprobs(6) == alone
