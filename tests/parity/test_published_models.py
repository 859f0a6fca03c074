"""Published checkpoints of other families serve by name, and chat as transformers + PEFT do."""

import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from support.api import pb
from support.checkpoints import randomize_adapter
from support.oracle import load_base
from support.parity import LEAST_EFFECT, assert_close
from support.server import scratch_folder, serve
from transformers import AutoTokenizer

MESSAGES = [{"role": "user", "content": "Name three rivers of Europe."}]
TOKENS = 8


@pytest.mark.parametrize(
    "model_id",
    [
        "ibm-granite/granite-4.0-350m",
        pytest.param(
            "allenai/OLMo-2-0425-1B-Instruct",
            marks=pytest.mark.skipif(
                not os.environ.get("LORAPLEX_LARGE_MODELS"),
                reason="needs 3 GB of disk and 12 GB of memory; set LORAPLEX_LARGE_MODELS=1",
            ),
        ),
    ],
)
def test_chat_with_an_adapter(model_id):
    folder = Path(
        snapshot_download(model_id, allow_patterns=["*.json", "*.jinja", "*.safetensors"])
    )
    adapters = scratch_folder()
    model = get_peft_model(load_base(folder), LoraConfig(r=4, target_modules="all-linear")).eval()
    torch.manual_seed(0)
    with torch.no_grad():
        randomize_adapter(model, strength=0.1)
    model.save_pretrained(adapters / "lora")

    messages = [pb.ChatMessage(**message) for message in MESSAGES]
    sampling = pb.Sampling(max_tokens=TOKENS, temperature=0, logprobs=True)
    with serve(model_id, adapter_dir=adapters, dtype="float32", generation_config="none") as server:
        (output,) = server.generate(
            pb.Prompt(adapter_id="lora", messages=messages, sampling=sampling)
        )

    tokenizer = AutoTokenizer.from_pretrained(folder)
    question = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    answer = list(output.token_ids)

    def rows():
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([question + answer])).logits
        return logits[0, len(question) - 1 : -1].log_softmax(-1)

    expected = rows()
    assert (output.usage.prompt_tokens, len(answer)) == (len(question), TOKENS)
    assert answer == expected.argmax(-1).tolist()
    assert output.text == tokenizer.decode(answer)
    assert_close(output.logprobs, expected.amax(-1), model_id)
    with model.disable_adapter():
        assert (rows() - expected).abs().mean() > LEAST_EFFECT
