"""The default model with the example adapters."""

import pytest
from support.api import pb, scored_prompt
from support.parity import assert_half_precision, assert_output_matches
from support.real_model import ANSWER, MODEL_ID, QUESTION, real_case
from support.server import serve
from tokenizers import Tokenizer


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
