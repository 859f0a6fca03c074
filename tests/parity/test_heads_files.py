"""Rarer files of adapters that classify or embed, and a base with a scale in its final norm."""

import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support.api import random_tokens
from support.checkpoints import edit_tensors, randomize_adapter
from support.heads import assert_classified, assert_embedded, heads_on, raw_embeddings, read
from support.oracle import load_base
from support.parity import LEAST_EFFECT
from support.quantized_models import copy_of
from support.server import serve

TOKENS = random_tokens(21)
WEIGHTS = "adapter_model.safetensors"


def serve_on(model, case, **flags):
    return serve(model, adapter_dir=case.adapter_dir, dtype="float32", **flags)


def test_files_that_also_hold_the_untrained_head():
    case = heads_on("llama_biased")
    folders = [
        case.add_classifier("biases", 3, "TOKEN_CLS", bias="all"),
        case.add_classifier("state_dict", 3, "TOKEN_CLS"),
    ]
    live = case.oracle.model("state_dict").state_dict()
    save_file({key: value.clone() for key, value in live.items()}, folders[1] / WEIGHTS)
    for folder in folders:
        with edit_tensors(folder / WEIGHTS) as tensors:
            tensors["base_model.model.score.original_module.bias"] += 1
    with serve_on(case.model, case) as server:
        assert_classified(server, case, [read(TOKENS, folder.name) for folder in folders])


def test_an_added_token_needs_only_the_embedding():
    case = heads_on("llama")
    torch.manual_seed(0)
    base = load_base(case.model, model_class=transformers.AutoModelForSequenceClassification)
    added = base.config.vocab_size
    base.resize_token_embeddings(added + 1, mean_resizing=False)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules=["v_proj"]))
    with torch.no_grad():
        randomize_adapter(model, strength=0.4)
    folder = case.adapter_dir / "larger"
    model.save_pretrained(str(folder), save_embedding_layers=True)
    assert not any("lm_head" in key for key in load_file(folder / WEIGHTS))
    case.oracle.use("larger", model)
    with serve_on(case.model, case) as server:
        assert_classified(server, case, [read([*TOKENS, added], "larger")])


def test_a_scale_that_was_folded_into_the_final_norm_is_undone():
    case = heads_on("llama")
    case.add_classifier("classifier", 3)
    case.add_classifier("own_norm", 3, modules_to_save=["model.norm"])
    case.add_embedder("embedder")
    folded = copy_of(case.model)
    with edit_tensors(folded / "model.safetensors") as tensors:
        fold = torch.linspace(0.5, 2, len(tensors["model.norm.weight"]))
        tensors["model.norm.weight"] /= fold
        tensors["lm_head.weight"] *= fold
    requests = [read(TOKENS, name) for name in ["classifier", "own_norm"]]
    with serve_on(folded, case, original_model=case.model) as server:
        assert_classified(server, case, requests)
        assert_embedded(server, case, raw_embeddings(["embedder"], 9))
    with serve_on(folded, case) as server:
        (uncorrected,) = server.classify(requests[0])
    assert (torch.tensor(uncorrected.logits) - case.logits(requests[0])).abs().max() > LEAST_EFFECT
