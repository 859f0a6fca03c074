"""The routes that classify and embed, as clients see them. tests/parity checks the numbers."""

import base64
import json
import shutil
import struct
import subprocess

import grpc
import pytest
from support.api import adapters_pb, fails_with, pb, prompt, random_tokens
from support.heads import END, heads_on, read
from support.server import TIMEOUT_SECONDS, binary, scratch_folder, serve, wait_until
from support.task_files import SENTENCE_FILES, write_files
from support.uploads import push, put
from support.web import ANY_PORT, http_client

Code = grpc.StatusCode
LABELS = ["ham", 'sp"am\x1b[2J', "été"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CHAT = [{"role": "user", "content": "hi"}]
CONTEXT, HIDDEN = 256, 90


@pytest.fixture(scope="module")
def case():
    case = heads_on("llama", max_position_embeddings=CONTEXT)
    (case.model / "chat_template.jinja").write_text(TEMPLATE)
    case.add("writer")
    write_files(
        case.add_classifier("spam", 3), {"config.json": {"id2label": dict(enumerate(LABELS))}}
    )
    case.add_classifier("reward", 1)
    case.add_classifier("tagger", 2, "TOKEN_CLS")
    write_files(case.add_embedder("search"), SENTENCE_FILES)
    case.add_embedder("bare")
    return case


@pytest.fixture(scope="module")
def server(case):
    flags = {"http_address": ANY_PORT, "served_model_name": "base", "threads": 1}
    with serve(case.model, adapter_dir=case.adapter_dir, **flags) as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    with http_client(server.process) as client:
        yield client


def post(http, path, **body):
    return http.post(path, json=body).raise_for_status().json()


def variant(case, source, files):
    """A new adapter, which is a copy of `source` with other `files`."""
    folder = case.adapter_dir / scratch_folder().name
    return write_files(shutil.copytree(case.adapter_dir / source, folder), files).name


def ids_of(server, text):
    return list(server.stub.Tokenize(pb.TokenizeRequest(text=text)).token_ids)


def cli(*arguments):
    result = subprocess.run(
        [binary(), *arguments], capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_classify_has_vllms_shape_and_grpcs_numbers(server, http):
    texts = ["one", "and another"]
    outputs = server.classify(*(read(text, "spam") for text in texts))
    tokens = [ids_of(server, text) for text in texts]
    for given in (texts, tokens):
        answer = post(http, "/classify", model="spam", input=given, user="me")
        assert answer["id"].startswith("classify-") and answer["created"] > 0
        assert (answer["object"], answer["model"]) == ("list", "spam")
        usage = answer["usage"]
        assert usage["prompt_tokens"] == usage["total_tokens"] == sum(map(len, tokens))
        assert answer["data"] == [
            {
                "index": index,
                "label": LABELS[list(output.probs).index(max(output.probs))],
                "probs": list(output.probs),
                "num_classes": 3,
                "logits": list(output.logits),
                "labels": LABELS,
                "adapter_digest": server.list_adapters()["spam"].digest,
            }
            for index, output in enumerate(outputs)
        ]
    for given in (texts[0], tokens[0]):
        (raw,) = post(http, "/classify", model="spam", input=given, use_activation=False)["data"]
        assert raw["probs"] == list(outputs[0].logits)


def test_a_token_classifier_answers_for_each_token(server, http):
    text = "a café"
    (output,) = server.classify(read(text, "tagger"))
    assert b"".join(token.text for token in output.tokens).decode() == text
    (item,) = post(http, "/classify", model="tagger", input=text)["data"]
    assert (item["label"], item["probs"], item["num_classes"]) == (None, [], 2)
    assert [(t["token_id"], t["text"], t["label"], t["probs"]) for t in item["tokens"]] == [
        (t.token_id, t.text.decode(errors="replace"), t.label, list(t.probs)) for t in output.tokens
    ]


def test_a_chat_is_read_as_it_stands(server, http):
    texts = ["user:hi;", "user:hi;assistant:"]
    plain, opened = server.classify(*(read(text, "reward") for text in texts))
    assert server.classify(pb.Prompt(adapter_id="reward", messages=CHAT)) == [plain]
    for expected, fields in [(plain, {}), (opened, {"add_generation_prompt": True})]:
        (item,) = post(http, "/classify", model="reward", messages=CHAT, **fields)["data"]
        assert item["logits"] == list(expected.logits)


def test_floats_and_base64_are_grpcs_bits(server, http):
    settings = {"prompt_name": "query", "dimensions": 7}
    (output,) = server.embed(read("hello", "search", **settings))
    body = {"model": "search", "input": "hello", **settings}
    (floats,) = post(http, "/v1/embeddings", **body)["data"]
    (packed,) = post(http, "/v1/embeddings", encoding_format="base64", **body)["data"]
    assert floats["object"] == "embedding" and floats["embedding"] == list(output.values)
    assert list(struct.unpack("<7f", base64.b64decode(packed["embedding"]))) == list(output.values)

    (raw,) = server.embed(read("hello", pooling=pb.POOLING_MEAN, normalize=False))
    answer = post(http, "/v1/embeddings", input="hello", pooling="mean", use_activation=False)
    assert (answer["model"], answer["data"][0]["embedding"]) == ("base", list(raw.values))


def test_a_mix_embeds_unless_its_folders_differ(server, case):
    def mixed(**weights):
        parts = [{"adapter_id": name, "weight": weight} for name, weight in weights.items()]
        return pb.Prompt(text="hello", adapters=parts)

    alone, summed = server.embed(read("hello", "search"), mixed(search=1, writer=0))
    assert list(summed.values) == pytest.approx(list(alone.values), abs=1e-5)
    other = variant(case, "search", {"1_Pooling/config.json": {"pooling_mode": "lasttoken"}})
    with fails_with(Code.INVALID_ARGUMENT, "prompts[0].adapters: ", "differ"):
        server.embed(mixed(**{"search": 1, other: 1}))
    with fails_with(Code.INVALID_ARGUMENT, '"spam" cannot be weighted'):
        server.classify(mixed(spam=0.5))


@pytest.mark.parametrize(
    ("model", "wrong", "route", "rpc"),
    [
        ("spam", ["generate", "embed"], "/classify", "Classify"),
        ("tagger", ["generate", "embed"], "/classify", "Classify"),
        ("bare", ["generate", "classify"], "/v1/embeddings", "Embed"),
        ("writer", ["classify"], "/v1/completions", "Generate"),
        ("", ["classify"], "/v1/completions", "Generate"),
    ],
)
def test_another_task_is_an_error_that_names_the_route(server, http, model, wrong, route, rpc):
    paths = {"generate": "/v1/completions", "classify": "/classify", "embed": "/v1/embeddings"}
    steps = server.stats().steps
    for task in wrong:
        with fails_with(Code.INVALID_ARGUMENT, "prompts[0].adapter_id: ", f"the {rpc} RPC"):
            getattr(server, task)(read("hi", model))
        body = {"model": model, "prompt" if task == "generate" else "input": "hi"}
        response = http.post(paths[task], json=body)
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, "model")
        assert f"use {route}" in error["message"]
    assert server.stats().steps == steps


def test_no_embedder_generates_in_a_mix_or_under_another_task_type(server, case):
    mixed = prompt("hi")
    mixed.adapters.extend(pb.WeightedAdapter(adapter_id=name) for name in ("writer", "bare"))
    for asked in (mixed, prompt("hi", variant(case, "writer", SENTENCE_FILES))):
        with fails_with(Code.INVALID_ARGUMENT, "embeds; use /v1/embeddings"):
            server.generate(asked)


@pytest.mark.parametrize(
    ("method", "fields", "field"),
    [
        ("classify", {"sampling": {"max_tokens": 1}}, "sampling"),
        ("classify", {"constraint": {"regex": "a"}}, "constraint"),
        ("classify", {"embedding": {"dimensions": 1}}, "embedding"),
        ("generate", {"embedding": {"dimensions": 1}}, "embedding"),
        ("embed", {"embedding": {"pooling": 9}}, "embedding.pooling"),
        ("embed", {"text": "", "token_ids": [307]}, "token_ids"),
        ("embed", {"text": ""}, "token_ids"),
    ],
)
def test_bad_prompts_name_their_field(server, method, fields, field):
    good = {"text": "hi", "adapter_id": "spam" if method == "classify" else ""}
    with fails_with(Code.INVALID_ARGUMENT, f"prompts[1].{field}: "):
        getattr(server, method)(pb.Prompt(**good), pb.Prompt(**good | fields))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": ["a", ""]}, "input[1]"),
        ({"input": [[1], [-1]]}, "input[1]"),
        ({"input": ["a", {}]}, "input[1]"),
        ({"input": ["a"] * 1025}, "input"),
        ({"messages": CHAT}, "input"),
        ({"dimensions": 0}, "dimensions"),
        ({"dimensions": HIDDEN + 1}, "dimensions"),
        ({"encoding_format": "bytes"}, "encoding_format"),
        ({"embed_dtype": "float16"}, "embed_dtype"),
        ({"pooling": "cls"}, "pooling"),
        ({"prompt_name": "other"}, "prompt_name"),
        ({"prompt_name": "query", "input": [1]}, "prompt_name"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"temperature": 1}, "temperature"),
    ],
)
def test_bad_bodies_name_their_member(http, fields, param):
    response = http.post("/v1/embeddings", json={"model": "search", "input": "hi"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_an_input_may_fill_the_context_and_is_cut_only_if_asked(http):
    def logits(tokens, **fields):
        return post(http, "/classify", model="spam", input=tokens, **fields)["data"][0]["logits"]

    long = random_tokens(CONTEXT + 1)
    error = http.post("/classify", json={"model": "spam", "input": long}).json()["error"]
    assert (error["param"], error["code"]) == ("input", "context_length_exceeded")
    assert logits(long, truncate_prompt_tokens=-1) == logits(long[:CONTEXT])
    assert logits(long, truncate_prompt_tokens=9, truncation_side="left") == logits(long[-9:])


def test_a_folders_limit_cuts_a_text_spares_ids_and_refuses_a_chat(server, case):
    text = "x" * 10 + "y" * 5000
    cut, head, whole = server.embed(
        read(text, "search"), read(text[:20], "search"), read(ids_of(server, text[:40]), "search")
    )
    assert cut.values == head.values
    assert (cut.usage.prompt_tokens, whole.usage.prompt_tokens) == (20, 40)
    settings = {"max_seq_length": 20, "modality_config": {"message": {"format": "flat"}}}
    with fails_with(Code.INVALID_ARGUMENT, "too long", "limit is 20"):
        server.embed(
            read(text[:20], variant(case, "search", {"sentence_bert_config.json": settings}))
        )


def modules(*types):
    paths = ["", "1_Pooling", "2_Dense"]
    return [{"path": path, "type": type} for path, type in zip(paths, types, strict=False)]


FIRST_TWO = [module["type"] for module in SENTENCE_FILES["modules.json"][:2]]


@pytest.mark.parametrize(
    ("source", "name", "content", "cause"),
    [
        ("spam", "config.json", "{", "not valid JSON"),
        ("spam", "config.json", {"id2label": {"0": "a", "1": "b"}}, "3 outputs, but 2 labels"),
        ("spam", "config.json", {"id2label": {"0": "a", "1": "b", "3": "c"}}, "label 2"),
        ("spam", "config.json", {"problem_type": "ranking"}, "problem_type"),
        ("spam", "config.json", {"pad_token_id": "x"}, "pad_token_id"),
        ("tagger", "config.json", {"text_config": {"is_causal": False}}, "bidirectional"),
        ("search", "modules.json", {}, "list of modules"),
        ("search", "modules.json", modules(*FIRST_TWO, "sentence_transformers.Dense"), "Dense"),
        ("search", "modules.json", modules("mine.Transformer", FIRST_TWO[1]), "mine.Transformer"),
        ("search", "modules.json", modules(FIRST_TWO[0]), "no Pooling"),
        ("search", "1_Pooling/config.json", None, "is missing"),
        ("search", "1_Pooling/config.json", "[", "not valid JSON"),
        ("search", "1_Pooling/config.json", {"pooling_mode_cls_token": True}, "bidirectional"),
        ("search", "2_Normalize/config.json", {"module_input_name": "x"}, "module_input_name"),
        ("search", "sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("search", "sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ("search", "config_sentence_transformers.json", {"default_prompt_name": "x"}, "default"),
    ],
)
def test_a_folder_is_exact_or_refused(server, case, source, name, content, cause):
    with fails_with(Code.INVALID_ARGUMENT, name, cause):
        server.load(variant(case, source, {name: content}))


def test_every_setting_enters_the_digest(server, case):
    changes = [
        ("search", {}),
        ("search", {"modules.json": SENTENCE_FILES["modules.json"][:2]}),
        ("search", {"1_Pooling/config.json": {"pooling_mode": "mean"}}),
        ("search", {"sentence_bert_config.json": {"max_seq_length": 21}}),
        ("search", {"config_sentence_transformers.json": {"prompts": {"query": "q: "}}}),
        ("reward", {}),
        ("reward", {"config.json": {"id2label": {"0": "score"}}}),
        ("reward", {"config.json": {"problem_type": "regression"}}),
        ("reward", {"config.json": {"pad_token_id": END}}),
    ]
    assert len({server.load(variant(case, *change)).digest for change in changes}) == len(changes)


def test_uploads_keep_every_file_and_their_task_across_a_restart(case, tmp_path):
    flags = {"upload_dir": tmp_path, "http_address": ANY_PORT, "threads": 1}
    with serve(case.model, adapter_dir=case.adapter_dir, **flags) as server:
        push(server, "a", case.adapter_dir / "spam")
        with http_client(server.process) as http:
            put(http, "b", case.adapter_dir / "search").raise_for_status()
        cli(
            "adapters", "push", case.adapter_dir / "search", "c", f"--grpc_address={server.address}"
        )
        labelled = server.classify(read("hi", "spam"))
        embedded = server.embed(read("hi", "search", prompt_name="query"))
    with serve(case.model, **flags) as server:
        tasks = {name: adapter.task for name, adapter in server.list_adapters().items()}
        assert tasks == {"a": adapters_pb.TASK_CLASSIFY} | dict.fromkeys(
            "bc", adapters_pb.TASK_EMBED
        )
        assert server.classify(read("hi", "a")) == labelled
        for name in "bc":
            assert server.embed(read("hi", name, prompt_name="query")) == embedded


def test_a_manifest_entry_names_labels_and_changes_with_its_version(server, case, tmp_path):
    manifest = tmp_path / "manifest.json"

    def write(**entry):
        content = {"version": 1, "adapters": {"judge": entry}}
        write_files(tmp_path, {"draft": content}).joinpath("draft").replace(manifest)

    (plain,) = server.classify(read([1, 2], "spam"))
    named = {"path": "spam", "labels": list("xyz"), "problem_type": "regression"}
    write(**named, pad_token_id=END, digest=plain.adapter_digest)
    with serve(case.model, adapter_dir=case.adapter_dir, adapter_manifest=manifest) as managed:

        def judge():
            return managed.classify(read([1, 2, END], "judge"))[0]

        first = judge()
        assert (list(first.labels), list(first.probs)) == (list("xyz"), list(plain.logits))
        assert plain.adapter_digest != first.adapter_digest
        assert managed.list_adapters()["judge"].digest == first.adapter_digest
        for entry, complaint in [
            (named | {"path": "reward"}, "1 outputs, but 3 labels"),
            (named | {"path": "writer"}, "has no head"),
            (named | {"labels": "xyz"}, "labels: must be a list"),
        ]:
            write(**entry)
            managed.process.wait_for_log(complaint)
            assert judge() == first
        write(path="reward", labels=["score"])
        wait_until(lambda: list(judge().labels) == ["score"])


def test_the_listings_and_check_say_what_an_adapter_does(server, http, case):
    tasks = {"writer": "generate", "spam": "classify", "tagger": "classify_tokens", "bare": "embed"}
    for name in tasks:
        server.load(name)
    tasks[variant(case, "spam", {})] = None
    address = f"--grpc_address={server.address}"
    cards = {card["id"]: card["task"] for card in http.get("/v1/models").json()["data"]}
    listed = json.loads(cli("adapters", "list", "--json", address))["adapters"]
    assert tasks.items() <= cards.items()
    assert tasks.items() <= {entry["adapter_id"]: entry["task"] for entry in listed}.items()
    assert " spam [classify]\n" in cli("adapters", "list", address)

    folders = [case.adapter_dir / name for name in ("spam", "search", "writer")]
    spam, search, writer = cli("check", f"--model={case.model}", *folders).split("\n\n")
    assert "classifies sequences (single_label_classification)" in spam and "3: ham, " in spam
    assert "mean, normalized, 90 dimensions" in search and 'query: "Q: "' in search
    assert "task        generates" in writer and "\x1b" not in spam


def test_the_classify_command(server):
    names, texts = ["spam", "reward", "tagger"], ["one", "two"]
    outputs = server.classify(*(read(text, name) for text in texts for name in names))
    command = ["classify", f"--grpc_address={server.address}", f"--adapters={','.join(names)}"]
    printed = json.loads(cli(*command, "--json", *texts))["outputs"]
    assert [(entry["input"], entry["adapter_id"]) for entry in printed] == [
        (index, name) for index in range(2) for name in names
    ]
    assert [entry.get("logits", []) for entry in printed] == [list(out.logits) for out in outputs]
    table = cli(*command, *texts)
    assert f"ham {outputs[0].probs[0]:.4f}" in table and "\x1b" not in table
    assert f"(logit {outputs[4].logits[0]:.4f})" in table
    assert f"LABEL_1 {outputs[5].tokens[0].probs[1]:.4f}" in table
