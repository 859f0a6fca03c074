"""Constrained answers of a random model, checked by the jsonschema package, pydantic and re."""

import datetime
import enum
import json
import re
import shutil
import subprocess
import uuid
from typing import Annotated, Literal

import grpc
import jsonschema
import openai
import pydantic
import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import same_bits
from support.api import fails_with, pb, prompt, random_tokens
from support.checkpoints import ATTENTION, randomize_adapter, save_byte_tokenizer, save_checkpoint
from support.cluster import serve_ranks
from support.endless import LONG_CONTEXT, bystander, wait_until_idle
from support.oracle import load_base
from support.parity import Case
from support.random_schemas import random_regex, random_schema
from support.server import binary, refusal, scratch_folder, serve, wait_until
from support.web import ANY_PORT, http_client
from transformers import AutoTokenizer

INVALID = grpc.StatusCode.INVALID_ARGUMENT
END, BASE_VOCABULARY = 256, 307
# The adapter "added" has these two tokens, and the second ends its answers.
WORD, OWN_END = 307, 308
ADAPTERS = ["", "first", "second", "added"]
# Its properties are not in the alphabet's order.
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"enum": [7, 36]}},
    "required": ["name", "age"],
}


def save_adapter_with_tokens(case):
    base = load_base(case.model)
    torch.manual_seed(0)
    base.resize_token_embeddings(OWN_END + 1, mean_resizing=False)
    saved = ["embed_tokens", "lm_head"]
    model = get_peft_model(base, LoraConfig(r=4, target_modules=ATTENTION, modules_to_save=saved))
    with torch.no_grad():
        randomize_adapter(model, 0.4)
    model.save_pretrained(str(case.adapter_dir / "added"))
    tokenizer = AutoTokenizer.from_pretrained(case.model)
    tokenizer.add_tokens(["maybe"])
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.save_pretrained(case.adapter_dir / "added")


@pytest.fixture(scope="module")
def case():
    sizes = {"max_position_embeddings": LONG_CONTEXT, "num_key_value_heads": 2}
    case = Case(save_checkpoint(scratch_folder(), num_attention_heads=6, head_dim=16, **sizes))
    save_byte_tokenizer(case.model)
    (case.model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    case.add("first")
    case.add("second", r=7)
    save_adapter_with_tokens(case)
    return case


@pytest.fixture(scope="module")
def manifest():
    path = scratch_folder() / "manifest.json"
    write_manifest(path, person={"path": "first", "json_schema": PERSON})
    return path


def write_manifest(path, **adapters):
    path.with_suffix(".new").write_text(json.dumps({"version": 1, "adapters": adapters}))
    path.with_suffix(".new").replace(path)


@pytest.fixture(scope="module")
def server(case, manifest):
    flags = {"adapter_manifest": manifest, "http_address": ANY_PORT, "served_model_name": "base"}
    with serve(case.model, adapter_dir=case.adapter_dir, threads=1, **flags) as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    with http_client(server.process) as client:
        yield client


@pytest.fixture(scope="module")
def closing(case):
    """A logit bias under which a random model soon closes what it has opened."""
    ids = AutoTokenizer.from_pretrained(case.model).convert_tokens_to_ids
    biases = {'"': 6, "]": 3, "}": 3, ",": 3, "<|end|>": 4, "@": 3, "\\": 3}
    spaces = dict.fromkeys("ĠĊĉč", -2)
    return {ids(token): bias for token, bias in (biases | spaces).items()}


def constrained(adapter="", seed=0, sampling=None, **kind):
    settings = {"max_tokens": 300, "temperature": 1.5, "seed": seed, "ignore_eos": False}
    request = prompt(random_tokens(3 + seed % 40, seed), adapter, **settings | (sampling or {}))
    if isinstance(kind.get("json_schema"), dict):
        kind["json_schema"] = json.dumps(kind["json_schema"])
    request.constraint.CopyFrom(pb.Constraint(**kind))
    return request


def texts(server, count=20, adapter="", sampling=None, **kind):
    outputs = server.generate(*(constrained(adapter, i, sampling, **kind) for i in range(count)))
    assert all(output.finish_reason == pb.FINISH_REASON_STOP for output in outputs)
    return [output.text for output in outputs]


def test_a_thousand_answers_are_valid(server, closing):
    schemas = [random_schema(seed) for seed in range(125)]
    requests = [
        constrained(ADAPTERS[i % 4], i, {"logit_bias": closing}, json_schema=schemas[i // 8])
        for i in range(1000)
    ]
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    ended = 0
    for i, output in enumerate(server.generate(*requests)):
        if output.finish_reason == pb.FINISH_REASON_STOP:
            validator = jsonschema.Draft202012Validator(schemas[i // 8], format_checker=checker)
            validator.validate(json.loads(output.text))
            ended += 1
    print(f"{ended} answers ended by themselves")
    assert ended > 900


def test_answers_match_random_regular_expressions(server):
    regexes = [random_regex(seed) for seed in range(200)]
    sampling = {"logit_bias": {END: 2}, "max_tokens": 24, "temperature": 3}
    requests = [constrained("", i, sampling, regex=regexes[i // 5]) for i in range(1000)]
    ended = [o for o in server.generate(*requests) if o.finish_reason == pb.FINISH_REASON_STOP]
    assert len(ended) > 800
    for output in ended:
        assert re.fullmatch(regexes[output.index // 5], output.text)


def test_the_other_kinds(server, closing):
    for regex in [r"[\^a]{2}\d\.(x|yz)?", r"^é.$|^\w{3}\ $", r"(?i)ab"]:
        assert all(re.fullmatch(regex, text) for text in texts(server, regex=regex))
    choices = ["yes", "yes!", 'n"o\n', "日本", ""]
    assert set(texts(server, 100, choice={"texts": choices})) == set(choices)
    for grammar in ['root ::= "(" root ")" | [ab]', 'start: "(" start ")" | /[ab]/']:
        for text in texts(server, grammar=grammar):
            opened, _, closed = re.fullmatch(r"(\(*)([ab])(\)*)", text).groups()
            assert len(opened) == len(closed)
    objects = texts(server, sampling={"logit_bias": closing, "max_tokens": 900}, json_object=True)
    assert (
        all(isinstance(json.loads(text), dict) for text in objects) and max(map(len, objects)) > 9
    )
    content = {"type": "json_schema", "json_schema": PERSON}
    tag = {"format": {"type": "tag", "begin": "<r>", "content": content, "end": "</r>"}}
    for text in texts(server, structural_tag=json.dumps(tag), sampling={"logit_bias": closing}):
        jsonschema.validate(json.loads(re.fullmatch(r"(?s)<r>(.*)</r>", text)[1]), PERSON)


def test_an_adapters_own_tokens(server):
    sampling = {"logit_bias": {WORD: 100, OWN_END: 100}}
    (output,) = server.generate(constrained("added", 0, sampling, regex="(maybe){2}"))
    assert (list(output.token_ids), output.text) == ([WORD, WORD, OWN_END], "maybemaybe")
    # A special token is no text, and the base model lacks the adapter's.
    (output,) = server.generate(constrained("added", 0, sampling, regex=r"<\|done\|>"))
    assert output.text == "<|done|>" and OWN_END not in output.token_ids[:-1]
    (output,) = server.generate(constrained(regex="(maybe){2}"))
    assert max(output.token_ids) < BASE_VOCABULARY and output.token_ids[-1] == END


def test_how_an_answer_ends(server, case):
    letter = AutoTokenizer.from_pretrained(case.model).convert_tokens_to_ids("x")
    eager = {"logit_bias": {END: 100}}
    assert texts(server, 1, sampling=eager, regex="x{1,9}") == ["x"]
    assert texts(server, 1, sampling=eager | {"min_tokens": 4}, regex="x{1,9}") == ["xxxx"]
    assert texts(server, 1, sampling=eager | {"min_tokens": 40}, regex="x{1,9}") == ["x" * 9]
    assert texts(server, 1, sampling=eager | {"ignore_eos": True}, regex="x{1,9}") == ["x" * 9]
    stop = {"stop_token_ids": [letter], "logit_bias": {letter: 100}}
    assert texts(server, 1, sampling=stop, regex="[xy]{3}") == ["yyy"]
    with fails_with(INVALID, "prompts[0].constraint.regex: no token can go on"):
        server.generate(constrained(sampling=stop, regex="yx"))
    wait_until_idle(server)


def test_min_tokens(server, http):
    eager = {"ignore_eos": False, "max_tokens": 20, "logit_bias": {END: 100, 5: 50}}
    for count in [0, 1, 7]:
        (output,) = server.generate(prompt([1, 2], min_tokens=count, **eager))
        assert list(output.token_ids) == [5] * count + [END]
    (output,) = server.generate(prompt([1, 2], min_tokens=20, stop_token_ids=[5], **eager))
    assert len(output.token_ids) == 20 and not {5, END} & set(output.token_ids)
    # Token 5 is "&". A stop string counts only if it ends after the first min_tokens.
    body = {"prompt": [1], "logit_bias": {"5": 100}, "stop": "&&", "min_tokens": 4}
    answer = http.post("/v1/completions", json=body).json()
    assert (answer["choices"][0]["text"], answer["usage"]["completion_tokens"]) == ("&&&", 5)
    for count in [-1, 21]:
        with fails_with(INVALID, "prompts[0].sampling.min_tokens"):
            server.generate(prompt([1, 2], min_tokens=count, **eager))


def mixed_batch():
    """The usual batch, and three constrained prompts that are as long."""
    sampling = {"max_tokens": 60, "top_logprobs": 2, "prompt_logprobs": True}
    penalized = sampling | {"temperature": 0, "repetition_penalty": 1.3, "min_tokens": 50}
    return [
        constrained("first", 30, sampling | {"top_p": 0.9}, regex=r"(\d[a-f]{2} ){30}"),
        *same_bits.batch("first", "second"),
        constrained("added", 39, penalized, json_schema={"type": "array", "minItems": 9}),
        constrained("", 5, sampling, json_schema=PERSON),
    ]


def test_same_bits_alone_batched_and_preempted(case, server):
    expected = same_bits.alone(server, mixed_batch())
    assert server.generate(*mixed_batch()) == expected
    tight = {"kv_cache_bytes": same_bits.tight_kv_cache_bytes(server), "max_step_tokens": 60}
    with serve(
        case.model, adapter_dir=case.adapter_dir, threads=2, speculate="off", **tight
    ) as other:
        assert other.generate(*mixed_batch()) == expected
        assert other.stats().preemptions > 0


def test_same_bits_at_two_ranks_in_one_process_or_two(case):
    flags = {"adapter_dir": case.adapter_dir, "threads": 1}
    with serve_ranks(case.model, 2, **flags) as server:
        expected = same_bits.alone(server, mixed_batch())
        assert server.generate(*mixed_batch()) == expected
    assert re.fullmatch(r"(\d[a-f]{2} )+\d?[a-f]{0,2}", expected[0].text)
    with serve_ranks(case.model, 2, nodes=2, **flags) as server:
        assert server.generate(*mixed_batch()) == expected


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"not": {}}, '"not"'),
        ({"if": {}, "then": {}}, '"if"'),
        (
            {"items": {"items": {}, "uniqueItems": True}},
            '"uniqueItems" cannot be enforced (at "#/items',
        ),
        ({"type": "array", "contains": {}}, '"contains"'),
        ({"dependentRequired": {"a": ["b"]}}, '"dependentRequired"'),
        ({"allOf": [{"minimum": 1}, {"maximum": 2}]}, '"allOf"'),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, '"oneOf"'),
        ({"oneOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, '"oneOf"'),
        ({"anyOf": [{"type": "string"}], "maxLength": 3}, '"maxLength"'),
        ({"enum": ["a", "bb"], "minLength": 2}, '"minLength"'),
        ({"$ref": "#/$defs/a", "minimum": 2, "$defs": {"a": {}}}, '"minimum"'),
        ({"$ref": "other.json"}, '"$ref"'),
        ({"type": "number", "multipleOf": 0.5}, "multipleOf"),
        ({"type": "integer", "multipleOf": 3, "minimum": 0}, "multipleOf"),
        ({"type": "string", "format": "regex"}, '"format"'),
        ({"type": "string", "format": "date", "maxLength": 3}, '"maxLength"'),
        ({"pattern": "a+b", "maxLength": 3}, '"maxLength"'),
        ({"pattern": "^(?=a).+$"}, "lookahead"),
        ({"pattern": '^"$'}, '"pattern"'),
        ({"type": "object", "minProperties": 2}, '"minProperties"'),
        ({"properties": {"a": {}}, "patternProperties": {"a": {}}}, '"patternProperties"'),
        ({"properties": {"a": {}}, "propertyNames": {"minLength": 2}}, '"propertyNames"'),
        ({"type": "number", "minimum": 1e-9, "maximum": 2e-9}, '"minimum"'),
        ({"const": [2**64 + 1]}, '"const"'),
        ({"type": "text"}, '"type"'),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ("{", "not valid JSON"),
        pytest.param(json.dumps({"title": "x" * 300_000}), "over the limit", id="large"),
    ],
)
def test_what_would_not_be_enforced_is_refused(server, schema, named):
    with fails_with(INVALID, "prompts[1].constraint.json_schema: ", named):
        server.generate(prompt([1]), constrained(json_schema=schema))


def test_bad_constraints_harm_no_other_call(server):
    cases = [
        ("regex", "(((a{99}){99}){99}){99}", "too large"),
        ("grammar", "root ::= missing", "missing"),
        ("regex", "(a", "parenthesis"),
        ("regex", r"(a)\1", "reference"),
        ("choice", {}, "no texts"),
        ("json_object", False, "must be true"),
        ("structural_tag", '{"format": {"json_schema": {"not": {}}}}', '"not"'),
    ]
    with bystander(server):
        for kind, value, phrase in cases:
            with fails_with(INVALID, f"prompts[0].constraint.{kind}: ", phrase):
                server.generate(constrained(**{kind: value}))
    assert "missing" not in server.process.log


def test_a_cache_without_room_and_a_model_without_a_tokenizer(case):
    with (
        serve(case.model, grammar_cache_bytes=1000) as server,
        fails_with(grpc.StatusCode.RESOURCE_EXHAUSTED, "--grammar_cache_bytes"),
    ):
        server.generate(constrained(regex="a"))
    bare = scratch_folder() / "bare"
    shutil.copytree(case.model, bare, ignore=shutil.ignore_patterns("tokenizer*"))
    with serve(bare) as server, fails_with(INVALID, "constraint.regex", "no tokenizer"):
        server.generate(constrained(regex="a"))


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(9, ge=0, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    colour: Colour = pydantic.Field(description="Of its coat.")


class Owner(pydantic.BaseModel):
    """Has what pydantic most often writes."""

    name: str = pydantic.Field(min_length=1, max_length=5, pattern="^[a-z]+$")
    born: datetime.date
    seen: datetime.datetime | None
    key: pydantic.UUID4
    other_key: uuid.UUID
    savings: float = pydantic.Field(ge=0)
    place: tuple[Annotated[float, pydantic.Field(gt=-90, lt=90)], bool]
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    heir: "Owner | None" = None


def test_pydantics_own_schemas(server, closing):
    class Extras(pydantic.BaseModel):
        counts: dict[Colour, int]
        site: pydantic.HttpUrl

    sampling = {"logit_bias": closing, "max_tokens": 3000}
    for text in texts(server, 8, sampling=sampling, json_schema=Owner.model_json_schema()):
        Owner.model_validate_json(text)
    schema = Extras.model_json_schema()
    for text in texts(server, 8, sampling=sampling, json_schema=schema):
        jsonschema.validate(json.loads(text), schema)


def test_the_openai_sdks_parse(http, closing):
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http)
    answer = client.chat.completions.parse(
        model="second",
        messages=[{"role": "user", "content": "hi"}],
        response_format=Owner,
        logit_bias={str(token): bias for token, bias in closing.items()},
        max_tokens=3000,
        seed=1,
        n=3,
    )
    for choice in answer.choices:
        assert isinstance(choice.message.parsed, Owner)
        assert list(json.loads(choice.message.content)) == list(Owner.model_fields)


def complete(http, **body):
    return http.post("/v1/completions", json={"prompt": "hi", "max_tokens": 400, "seed": 1} | body)


def test_http_gives_what_grpc_does(server, http):
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": "ok"}}
    described = {"name": "person", "schema": PERSON, "strict": False}
    cases = [
        ({"response_format": {"type": "json_schema", "json_schema": described}}, "json_schema"),
        ({"response_format": {"type": "json_object"}}, "json_object"),
        ({"response_format": tag}, "structural_tag"),
        ({"structured_outputs": {"json": PERSON, "regex": None}}, "json_schema"),
        ({"structured_outputs": {"json": json.dumps(PERSON)}}, "json_schema"),
        ({"structured_outputs": {"json_object": True}}, "json_object"),
        ({"structured_outputs": {"regex": "[a-z]{5}"}}, "regex"),
        ({"structured_outputs": {"choice": ["up", "down"]}}, "choice"),
        ({"structured_outputs": {"grammar": "root ::= [0-9]{4}"}}, "grammar"),
        ({"structured_outputs": {"structural_tag": json.dumps(tag)}}, "structural_tag"),
    ]
    values = {"json_schema": json.dumps(PERSON), "json_object": True, "regex": "[a-z]{5}"}
    values |= {"choice": {"texts": ["up", "down"]}, "grammar": "root ::= [0-9]{4}"}
    values |= {"structural_tag": json.dumps(tag)}
    for body, kind in cases:
        sampling = pb.Sampling(max_tokens=400, seed=1)
        request = pb.Prompt(text="hi", sampling=sampling, constraint={kind: values[kind]})
        answer = complete(http, **body).raise_for_status().json()
        assert answer["choices"][0]["text"] == server.generate(request)[0].text, body


def test_http_errors_name_their_field(http):
    unique = {"name": "n", "schema": {"type": "array", "uniqueItems": True}}
    cases = [
        ("response_format", {"type": "xml"}, ".type: "),
        ("response_format", {"type": "json_schema"}, ".json_schema: is required"),
        (
            "response_format",
            {"type": "json_schema", "json_schema": unique},
            ".json_schema.schema: ",
        ),
        ("structured_outputs", {}, ": needs one of"),
        ("structured_outputs", {"regex": "("}, ".regex: "),
        ("structured_outputs", {"regex": "a", "choice": ["a"]}, ".choice: cannot go with regex"),
        ("structured_outputs", {"choice": "a"}, ".choice: must be a list"),
        ("structured_outputs", {"json": 3}, ".json: "),
        ("structured_outputs", {"json_object": True, "whitespace_pattern": " "}, ".whitespace"),
    ]
    for field, value, rest in cases:
        response = complete(http, **{field: value})
        assert response.status_code == 400
        assert response.json()["error"]["message"].startswith(field + rest)


def test_a_manifests_default_schema(case, server, http, manifest):
    def text(**body):
        return complete(http, **body).raise_for_status().json()["choices"][0]["text"]

    assert text(model="person") == text(model="first", structured_outputs={"json": PERSON})
    assert list(json.loads(text(model="person"))) == ["name", "age"]
    assert text(model="person", response_format={"type": "text"}) == text(model="first")
    assert text(model="person", structured_outputs={"choice": ["own"]}) == "own"

    other = {"path": "second", "json_schema": {"const": 2}}
    write_manifest(manifest, person={"path": "first", "json_schema": {"const": 1}}, other=other)
    wait_until(lambda: text(model="person") == "1")
    mix = pb.Prompt(text="hi", adapters=[{"adapter_id": "person"}, {"adapter_id": "other"}])
    with fails_with(INVALID, "prompts[0].constraint: is needed"):
        server.generate(mix)
    write_manifest(manifest, person={"path": "first"})
    wait_until(lambda: text(model="person") == text(model="first"))

    bad = scratch_folder() / "manifest.json"
    write_manifest(bad, first={"json_schema": {"not": {}}})
    log = refusal(case.model, adapter_dir=case.adapter_dir, adapter_manifest=bad)
    assert '"json_schema": "not" cannot be enforced' in log


def test_the_command_line(server):
    file = scratch_folder() / "schema.json"
    file.write_text('{"const": "from a file"}')
    command = [binary(), "generate", f"--grpc_address={server.address}", "hi"]
    for schema, expected in [(file, '"from a file"\n'), ('{"const": 3}', "3\n")]:
        assert subprocess.check_output([*command, f"--schema={schema}"], text=True) == expected
    missing = subprocess.run([*command, "--schema=missing"], capture_output=True, text=True)
    assert missing.returncode != 0 and "--schema" in missing.stderr
