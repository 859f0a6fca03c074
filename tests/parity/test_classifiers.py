"""Classifiers give the logits of transformers and PEFT, and the scores of their pipeline."""

import json

import pytest
import torch
import transformers
from support.api import pb, random_tokens
from support.checkpoints import edit_json
from support.family_models import SHORT_CONTEXT
from support.heads import END, assert_classified, assert_embedded, heads_on, raw_embeddings, read
from support.parity import LEAST_EFFECT, assert_close
from support.server import serve
from support.web import ANY_PORT, http_client

TEXT = "Is a café a bad idea?"
TOKENS = random_tokens(37)
# Where the end token is also the pad token, transformers reads positions 36, 36, 38 and 0.
ENDINGS = [[*TOKENS, END], [*TOKENS, END, END, END], [*TOKENS, END, 7], [END, END]]


def serve_case(case, **flags):
    return serve(case.model, adapter_dir=case.adapter_dir, dtype="float32", **flags)


@pytest.fixture(scope="module")
def case():
    return heads_on("llama_biased")


@pytest.fixture(scope="module")
def server(case):
    with serve_case(case, http_address=ANY_PORT) as server:
        yield server


@pytest.mark.parametrize("ranks", [1, 2])
def test_heads_of_1_2_and_50_labels_share_a_step(ranks):
    case, requests = heads_on("llama"), []
    for task in ["SEQ_CLS", "TOKEN_CLS"]:
        for labels in [1, 2, 50]:
            case.add_classifier(f"{task}-{labels}", labels, task)
            requests.append(read(random_tokens(20 + labels), f"{task}-{labels}"))
    with serve_case(case, tensor_parallel=ranks) as server:
        assert_classified(server, case, requests)
        assert server.stats().max_step_adapters == len(requests)


KINDS = {
    "dora": {"use_dora": True},
    "all_linear": {"target_modules": "all-linear"},
    # PEFT trains the head whole all the same.
    "head_among_targets": {"target_modules": ["q_proj", "v_proj", "score"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "saved_final_norm": {"modules_to_save": ["model.norm"]},
    "bfloat16": {"stored_dtype": torch.bfloat16},
    "no_task_type": {"task_type": None, "modules_to_save": ["score"]},
    "tagger_without_bias": {"task": "TOKEN_CLS", "config": {"token_classification_bias": False}},
}


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_classifier(server, case, kind):
    case.add_classifier(kind, 3, **KINDS[kind])
    assert_classified(server, case, [read(TOKENS, kind)])


BARE_KINDS = {
    "bare_tables": {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["norm"]},
    "bare_patterns": {
        "target_modules": r"layers\.\d\.mlp\.(up|down)_proj",
        # The second pattern would match the same modules in a model that generates.
        "alpha_pattern": {r"^layers\.0\..*": 15, r"^model\.layers\.1\..*": 99},
    },
    "bare_no_task_type": {"task_type": None},
    "with_vocabulary": {"model_class": transformers.AutoModelForCausalLM},
}


@pytest.mark.parametrize("kind", BARE_KINDS)
def test_kinds_of_feature_extractor(server, case, kind):
    case.add_embedder(kind, **BARE_KINDS[kind])
    assert_embedded(server, case, raw_embeddings([kind], 20))


@pytest.mark.parametrize(
    ("labels", "problem", "reported"),
    [
        (1, None, pb.PROBLEM_TYPE_SINGLE_LABEL),
        (1, "regression", pb.PROBLEM_TYPE_REGRESSION),
        (3, "regression", pb.PROBLEM_TYPE_REGRESSION),
        (2, None, pb.PROBLEM_TYPE_SINGLE_LABEL),
        (50, "single_label_classification", pb.PROBLEM_TYPE_SINGLE_LABEL),
        (12, "multi_label_classification", pb.PROBLEM_TYPE_MULTI_LABEL),
    ],
)
def test_labels_and_scores_are_the_pipelines(server, case, labels, problem, reported):
    name, config = f"{problem}-{labels}", {"problem_type": problem}
    if problem:
        config["id2label"] = {index: f"topic {labels - index}" for index in range(labels)}
    case.add_classifier(name, labels, config=config, save_config=bool(problem))
    pipeline = transformers.TextClassificationPipeline(
        model=case.oracle.model(name).get_base_model(),
        tokenizer=transformers.AutoTokenizer.from_pretrained(case.model),
        device="cpu",
    )
    ranked = pipeline(TEXT, top_k=None)
    scores = {entry["label"]: entry["score"] for entry in ranked}

    (output,) = server.classify(read(TEXT, name))
    assert sorted(output.labels) == sorted(scores)
    expected = torch.tensor([scores[label] for label in output.labels])
    assert_close(output.probs, expected, "probs")
    assert (output.label, output.problem_type) == (ranked[0]["label"], reported)
    with http_client(server.process) as http:
        answer = http.post("/classify", json={"model": name, "input": TEXT}).raise_for_status()
    (item,) = answer.json()["data"]
    assert_close(item["probs"], expected, "probs over HTTP")
    assert (item["label"], item["num_classes"]) == (output.label, labels)


def test_each_token_gets_a_softmax_and_a_label(server, case):
    names = dict(enumerate(["O", "B-PLACE", "I-PLACE"]))
    case.add_classifier("places", 3, "TOKEN_CLS", {"id2label": names}, save_config=True)
    tokens = transformers.AutoTokenizer.from_pretrained(case.model).encode(TEXT)
    logits = case.logits(read(tokens, "places"))
    (output,) = server.classify(read(TEXT, "places"))
    assert [token.token_id for token in output.tokens] == tokens
    assert_close([list(token.probs) for token in output.tokens], logits.softmax(-1), "probs")
    assert [token.label for token in output.tokens] == [names[i] for i in logits.argmax(1).tolist()]


def assert_end_tokens(server, case, name, passed_over):
    outputs = assert_classified(server, case, [read(ids, name) for ids in [TOKENS, *ENDINGS]])
    without, ended = (torch.tensor(output.logits) for output in outputs[:2])
    assert ((without - ended).abs().max() < LEAST_EFFECT) == passed_over


def test_without_a_pad_token_the_end_token_is_read(server, case):
    case.add_classifier("unpadded", 4)
    assert_end_tokens(server, case, "unpadded", passed_over=False)


def test_a_pad_token_in_the_adapters_config(server, case):
    case.add_classifier("padded", 4, config={"pad_token_id": END}, save_config=True)
    assert_end_tokens(server, case, "padded", passed_over=True)


def test_a_pad_token_that_only_the_trainers_tokenizer_shows(server, case):
    folder = case.add_classifier("trainer", 4, config={"pad_token_id": END})
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.model, pad_token="<|end|>")
    tokenizer.save_pretrained(folder)
    assert_end_tokens(server, case, "trainer", passed_over=True)


def test_a_pad_token_in_the_bases_config_and_what_overrides_it(tmp_path):
    case = heads_on("llama", pad_token_id=END)
    case.add_classifier("inherits", 4)
    case.add_classifier("other", 4, config={"pad_token_id": 7}, save_config=True)
    case.add_classifier("none", 4, config={"pad_token_id": None}, save_config=True)
    case.add_classifier("listed", 4, config={"pad_token_id": 7})
    case.add_classifier("tagger", 4, "TOKEN_CLS")
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps({"version": 1, "adapters": {"listed": {"pad_token_id": 7}}}))
    with serve_case(case, adapter_manifest=manifest) as server:
        assert_end_tokens(server, case, "inherits", passed_over=True)
        for name in ["other", "none", "listed"]:
            assert_end_tokens(server, case, name, passed_over=False)
        # Only a sequence's classifier looks for pad tokens.
        assert_classified(server, case, [read(ENDINGS[1], "tagger")])
        last = read(ENDINGS[1], pooling=pb.POOLING_LAST_TOKEN, normalize=False)
        assert_embedded(server, case, [last])


@pytest.mark.parametrize(("base", "pad"), [("gemma3_multimodal", 0), ("olmo2", 1)])
def test_a_config_that_names_no_pad_token_has_its_familys(base, pad):
    case = heads_on(base)
    with edit_json(case.model / "config.json") as config:
        del config.get("text_config", config)["pad_token_id"]
    case.add_classifier("classifier", 4)
    assert case.oracle.model("classifier").config.get_text_config().pad_token_id == pad
    with serve_case(case) as server:
        assert_classified(server, case, [read([*TOKENS, pad], "classifier")])


def test_pad_tokens_count_towards_longropes_switch():
    case = heads_on("phi4_mini", pad_token_id=END)
    case.add_classifier("classifier", 4)
    short, long = (read(ids, "classifier") for ids in [TOKENS, TOKENS + [END] * SHORT_CONTEXT])
    assert (case.logits(short) - case.logits(long)).abs().max() > LEAST_EFFECT
    with serve_case(case) as server:
        assert_classified(server, case, [short, long])
