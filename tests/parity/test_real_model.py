"""The default model with the example adapters."""

import json

import pytest
import torch
from peft import PeftModel
from support.api import ROOT, pb, scored_prompt
from support.heads import read
from support.oracle import load_base
from support.parity import assert_close, assert_half_precision, assert_output_matches
from support.real_model import ANSWER, MODEL_ID, QUESTION, real_case
from support.server import serve
from tokenizers import Tokenizer
from transformers import AutoModelForSequenceClassification


@pytest.fixture(scope="module")
def case():
    return real_case()


@pytest.fixture(scope="module")
def tokenizer(case):
    return Tokenizer.from_file(str(case.model / "tokenizer.json"))


def test_one_batch_gives_the_greedy_text_of_peft(case, tokenizer):
    names = ["", *case.adapters]
    offline = {"HF_HUB_OFFLINE": "1"}
    with serve(MODEL_ID, offline, adapter_dir=case.adapter_dir, dtype="float32") as server:
        outputs = server.generate(*(scored_prompt(QUESTION, name, **ANSWER) for name in names))
        stats = server.stats()
    assert (stats.max_step_sequences, stats.max_step_adapters) == (4, 3)
    assert len({output.text for output in outputs}) == 4

    question = tokenizer.encode(QUESTION).ids
    end = tokenizer.token_to_id("<|im_end|>")
    for name, output in zip(names, outputs, strict=True):
        assert_output_matches(case, scored_prompt(question, name), output)
        # Being PEFT's likeliest token at every position makes this PEFT's greedy answer.
        rows = case.oracle.logprobs([*question, *output.token_ids], name)[len(question) - 1 : -1]
        assert output.token_ids == rows.argmax(-1).tolist()
        assert output.text == tokenizer.decode(list(output.token_ids))
        assert end not in output.token_ids[:-1]
        assert (output.finish_reason == pb.FINISH_REASON_STOP) == (output.token_ids[-1] == end)


@pytest.mark.parametrize("unit", ["auto", "none"])
def test_bfloat16(case, tokenizer, unit):
    question = tokenizer.encode(QUESTION).ids
    requests = [scored_prompt(question, name) for name in ["", *case.adapters]]
    with serve(
        case.model, adapter_dir=case.adapter_dir, dtype="bfloat16", matrix_unit=unit
    ) as server:
        assert unit == "auto" or "," not in server.info().backend
        assert_half_precision(server, case, requests)


def test_the_guardrail_gives_the_logits_of_peft_and_the_right_labels(case, tokenizer):
    lines = (ROOT / "examples/data/guardrail.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [row for row in map(json.loads, lines) if row["held_out"]][:20]
    with serve(case.model, adapter_dir=case.adapter_dir, dtype="float32") as server:
        outputs = server.classify(*(read(row["text"], "guardrail") for row in rows))
    right = [output.label == row["label"] for row, output in zip(rows, outputs, strict=True)]
    assert sum(right) >= 17

    base = load_base(case.model, model_class=AutoModelForSequenceClassification)
    model = PeftModel.from_pretrained(base, case.adapter_dir / "guardrail").eval()
    for row, output in zip(rows[:4], outputs[:4], strict=True):
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([tokenizer.encode(row["text"]).ids])).logits[0]
        assert_close(output.logits, logits, row["text"])
