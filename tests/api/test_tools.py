"""Tools and reasoning on a tiny random model, on gRPC and on the three HTTP APIs."""

import json
import re
import shutil

import anthropic
import grpc
import jsonschema
import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from support.api import fails_with, pb
from support.checkpoints import edit_json, save_byte_tokenizer, save_checkpoint
from support.parity import Case
from support.server import scratch_folder, serve
from support.web import ANY_PORT, http_client
from transformers import AutoTokenizer

KEY = "a-key-of-some-length"
# It prints all that it is given. The comment holds the signs of a model's way of answering.
TEMPLATE = """{# SIGNS #}{{ tools | tojson }}{{ reasoning_effort }}
{%- for m in messages %}({{ m.role }}{{ m.tool_call_id }}){{ m.reasoning_content }}|{{ m.content }}
{%- for call in m.tool_calls %}{{ call.id }}{{ call.function | tojson }}{% endfor %}
{%- endfor %}{% if add_generation_prompt %}(assistant)
{%- if enable_thinking %}{{ '<thi' + 'nk>\\n' }}
{%- endif %}{% endif %}"""
SIGNS = {
    "hermes": '<tool_call> "arguments":',
    "thinker": '<think> <tool_call> "arguments":',
    "xml": "<tool_call> <function= <parameter=",
    "llama": '<|start_header_id|> "parameters":',
    "nemo": "[TOOL_CALLS]",
    "ministral": "[TOOL_CALLS] [ARGS]",
    "granite": "<|start_of_role|> <|tool_call|>",
    "plain": "",
    "own": "",
    "odd": "",
}
OWN = {
    "start_anchor": "(assistant)",
    "fields": {
        "content": {"close": "<|end|>"},
        "tool_calls": {"open": "[ARGS]", "close": "<|end|>", "content": "json"},
    },
}
CALL = '{"name": "paint", "arguments": {"coats": "2", "colour": "red"}}'
SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "</think>"]
WORDS = ["<think>", " Hm. ", " Well. ", "<tool_call>", "</tool_call>", "</parameter>", CALL]
WORDS += [f"\n<tool_call>{CALL}</tool_call>", "wait[ARGS]{}"]

PAINT = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "blue"]},
        "coats": {"type": "integer", "minimum": 1, "maximum": 3},
        "note": {"type": "string"},
        "where": {"$ref": "#/$defs/Place"},
    },
    "required": ["colour", "coats", "where"],
    "additionalProperties": False,
    "$defs": {"Place": {"type": "object", "properties": {"inside": {"type": "boolean"}}}},
}
SCHEMAS = {"paint": PAINT, "wait": {"type": "object", "maxProperties": 0}}
TOOLS = [
    {"type": "function", "function": {"parameters": PAINT, "name": "paint", "description": "é<"}},
    {"function": {"name": "wait"}, "type": "function"},
]
QUESTION = [{"role": "user", "content": "Go"}]
ARGUMENTS = {"z": 1.0, "a": [None, {"é": -2}]}


@pytest.fixture(scope="module")
def case():
    case = Case(save_checkpoint(scratch_folder(), vocab_size=320, max_position_embeddings=2048))
    tokenizer = save_byte_tokenizer(case.model)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(WORDS)
    tokenizer.save(str(case.model / "tokenizer.json"))
    (case.model / "chat_template.jinja").write_text(TEMPLATE.replace("SIGNS", SIGNS["hermes"]))
    case.add("a")
    for name, signs in SIGNS.items():
        folder = shutil.copytree(case.adapter_dir / "a", case.adapter_dir / name)
        (folder / "chat_template.jinja").write_text(TEMPLATE.replace("SIGNS", signs))
    for name, template in [("own", OWN), ("odd", OWN | {"fields": {"sources": {}}})]:
        config = shutil.copy(case.model / "tokenizer_config.json", case.adapter_dir / name)
        with edit_json(case.adapter_dir / name / config) as settings:
            settings["response_template"] = template
    folder = shutil.copytree(case.adapter_dir / "a", case.adapter_dir / "named")
    with edit_json(folder / shutil.copy(case.model / "tokenizer_config.json", folder)) as settings:
        settings["chat_template"] = [
            {"name": "default", "template": "no tools"},
            {"name": "tool_use", "template": TEMPLATE.replace("SIGNS", SIGNS["hermes"])},
        ]
    return case


@pytest.fixture(scope="module")
def tokenizer(case):
    return AutoTokenizer.from_pretrained(case.model)


@pytest.fixture(scope="module")
def server(case):
    flags = {"http_address": ANY_PORT, "dtype": "float32", "threads": 1}
    keys = scratch_folder() / "keys"
    keys.write_text(KEY)
    with serve(case.model, adapter_dir=case.adapter_dir, api_keys_file=keys, **flags) as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    with http_client(server.process, headers={"Authorization": f"Bearer {KEY}"}) as client:
        yield client


@pytest.fixture(scope="module")
def client(http):
    url = http.base_url.join("/v1")
    return openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, http_client=http)


@pytest.fixture(scope="module")
def claude(http):
    with anthropic.DefaultHttpxClient(trust_env=False) as own:
        url = str(http.base_url)
        yield anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, http_client=own)


@pytest.fixture(scope="module")
def script(tokenizer):
    """Returns the settings with which the model says these tokens, and then ends its answer."""

    def settings(*tokens):
        ids = tokenizer.convert_tokens_to_ids([*tokens, "<|end|>"])
        biases = {token: 100 - 12 * place for place, token in enumerate(ids)}
        return {"logit_bias": biases, "repetition_penalty": 100, "temperature": 0}

    return settings


def chat(http, model, **settings):
    body = {"model": model, "messages": QUESTION, "max_tokens": 300} | settings
    response = http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    ChatCompletion.model_validate(response.json(), strict=True)
    return response.json()["choices"]


def parts(choice):
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls") or []]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return message.get("reasoning"), message["content"], calls, choice["finish_reason"]


def history(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "paint", "arguments": arguments}}
    return [
        {"role": "system", "content": "Obey"},
        *QUESTION,
        {"role": "assistant", "content": "Ok", "reasoning_content": "So", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "done"},
        {"role": "user", "content": "More"},
    ]


@pytest.mark.parametrize("model", ["hermes", "named"])
def test_the_prompt_is_that_of_transformers(http, tokenizer, model):
    options = {"tools": TOOLS, "reasoning_effort": "none"}
    expected = tokenizer.apply_chat_template(
        history(ARGUMENTS), add_generation_prompt=True, return_dict=False, **options
    )
    messages = history(json.dumps(ARGUMENTS))
    [choice] = chat(http, model, messages=messages, max_tokens=1, return_token_ids=True, **options)
    assert choice["prompt_token_ids"] == expected


def test_reasoning_text_and_calls_on_grpc(server, script):
    sampling = script("<think>", " Hm. ", "</think>", " Well. ", WORDS[-2])
    request = pb.GenerateRequest(
        prompts=[
            pb.Prompt(
                messages=QUESTION,
                adapter_id="thinker",
                chat={"tools": [json.dumps(tool) for tool in TOOLS]},
                sampling=sampling,
            )
        ]
    )
    key = [("authorization", f"Bearer {KEY}")]
    [whole] = server.stub.Generate(request, metadata=key).outputs
    assert (whole.reasoning, whole.text) == ("Hm.", "Well.")
    [call] = whole.tool_calls
    assert (call.name, call.arguments) == ("paint", '{"coats": 2, "colour": "red"}')
    assert re.fullmatch(r"[a-zA-Z0-9]{9}", call.id)
    assert whole.finish_reason == pb.FINISH_REASON_TOOL_CALLS
    assert whole.usage.reasoning_tokens == len(["<think>", " Hm. ", "</think>"])
    pieces = [o for m in server.stub.GenerateStream(request, metadata=key) for o in m.outputs]
    assert "".join(piece.reasoning + piece.text for piece in pieces) == "Hm.Well."
    assert [c.arguments for piece in pieces for c in piece.tool_calls] == [call.arguments]

    request.prompts[0].chat.tools.append("[")
    with fails_with(grpc.StatusCode.INVALID_ARGUMENT, "prompts[0].chat.tools[2]: not valid JSON"):
        server.stub.Generate(request, metadata=key)


PAINTED = ("paint", {"coats": 2, "colour": "red"})
TWO_CALLS = ["<tool_call>", CALL, "</tool_call>", WORDS[-2]]


@pytest.mark.parametrize(
    ("model", "tokens", "settings", "expected"),
    [
        ("hermes", TWO_CALLS, {}, (None, None, [PAINTED] * 2, "tool_calls")),
        (
            "hermes",
            TWO_CALLS,
            {"parallel_tool_calls": False},
            (None, None, [PAINTED], "tool_calls"),
        ),
        ("hermes", TWO_CALLS[:1], {}, (None, "<tool_call>", [], "stop")),
        ("hermes", [WORDS[-2], " Hm. "], {"max_tokens": 2}, (None, "Hm. ", [PAINTED], "length")),
        ("ministral", ["[TOOL_CALLS]", WORDS[-1]], {}, (None, None, [("wait", {})], "tool_calls")),
        ("own", [" Hm. ", "[ARGS]", CALL], {}, (None, "Hm.", [PAINTED], "tool_calls")),
        # The decoder holds the space back, and the special token must not pass it.
        ("own", [" Hm. ", "[ARGS]", CALL], {"stop": ". x"}, (None, "Hm.", [PAINTED], "tool_calls")),
        (
            "thinker",
            [" Hm. ", "</think>", WORDS[-2]],
            {"reasoning_effort": "low", "tools": None},
            ("Hm.", WORDS[-2].lstrip(), [], "stop"),
        ),
        (
            "hermes",
            [" Hm. ", "<think>", "</think>", WORDS[-2]],
            {"tools": None},
            (None, f" Hm. <think>{WORDS[-2]}", [], "stop"),
        ),
        ("odd", [" Hm. "], {"tools": None}, (None, " Hm. ", [], "stop")),
    ],
)
def test_answers(http, client, script, model, tokens, settings, expected):
    settings = {"tools": TOOLS} | script(*tokens) | settings
    assert parts(chat(http, model, **settings)[0]) == expected
    with client.chat.completions.stream(model=model, messages=QUESTION, extra_body=settings) as s:
        s.until_done()
        [choice] = s.current_completion_snapshot.model_dump()["choices"]
    choice["message"]["content"] = choice["message"]["content"] or None
    assert parts(choice) == expected


@pytest.fixture(scope="module")
def noise(tokenizer):
    """Random tokens, with a bias towards those that close something."""
    closers = ['"', "}", "]", "</parameter>", "</think>", "<|end|>"]
    biases = dict.fromkeys(tokenizer.convert_tokens_to_ids(closers), 20)
    return {"temperature": 5, "seed": 1, "n": 12, "logit_bias": biases, "tools": TOOLS}


def valid_calls(choices):
    """Returns the names of each answer's calls. Most answers must have ended by themselves."""
    ended = [parts(choice) for choice in choices if choice["finish_reason"] != "length"]
    assert len(ended) > len(choices) / 2
    for _, _, calls, _ in ended:
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[name])
    return [[name for name, _ in calls] for _, _, calls, _ in ended]


@pytest.mark.parametrize("model", [name for name in SIGNS if name != "odd"])
def test_required_and_named_calls_are_valid(http, noise, model):
    choices = chat(http, model, tool_choice="required", **noise)
    assert all(valid_calls(choices))
    assert all(c["message"]["content"] is None for c in choices if c["finish_reason"] != "length")
    named = {"type": "function", "function": {"name": "paint"}}
    assert all(n == ["paint"] for n in valid_calls(chat(http, model, tool_choice=named, **noise)))


def test_strict_calls_are_valid_and_none_allows_no_call(http, noise, tokenizer):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    eager = noise["logit_bias"] | {tokenizer.convert_tokens_to_ids("<tool_call>"): 20}
    settings = noise | {"tools": strict, "logit_bias": eager}
    names = valid_calls(chat(http, "hermes", **settings))
    assert [] in names
    assert ["paint"] in names
    for choice in chat(http, "hermes", tool_choice="none", **settings):
        assert "<tool_call>" not in choice["message"]["content"]
        assert not parts(choice)[2]


def test_a_grammar_starts_after_the_reasoning(http, noise):
    noise = noise | {"reasoning_effort": "high"}
    choices = chat(http, "thinker", tool_choice="required", **noise)
    assert all(valid_calls(choices))
    assert any(parts(choice)[0] for choice in choices)
    form = {"type": "json_schema", "json_schema": {"name": "p", "schema": PAINT}}
    answers = [parts(choice) for choice in chat(http, "thinker", response_format=form, **noise)]
    assert any(reasoning for reasoning, *_ in answers)
    assert {"stop", "tool_calls"} <= {reason for *_, reason in answers}
    for _, text, _, reason in answers:
        if reason == "stop":
            jsonschema.validate(json.loads(text), PAINT)


def tool_with(**function):
    return [{"type": "function", "function": {"name": "f"} | function}]


UNIQUE = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
SHORT = {"properties": {"a": {"type": "string", "minLength": 2}}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0].type: only function is supported"),
        ({"tools": tool_with(name='a"')}, "tools[0].function.name: must be"),
        ({"tools": TOOLS * 2}, 'tools[2].function.name: two tools are called "paint"'),
        ({"tools": TOOLS * 513}, "tools: 1026 tools are over the limit"),
        ({"tools": None, "tool_choice": "required"}, "tool_choice: a call cannot be required"),
        ({"tool_choice": "any"}, "tool_choice: must be"),
        ({"tool_choice": tool_with()[0]}, 'tool_choice: no tool is called "f"'),
        ({"tools": tool_with(parameters=UNIQUE, strict=True)}, "tools[0].function.parameters: "),
        ({"tools": tool_with(parameters=SHORT, strict=True), "model": "xml"}, "minLength"),
        ({"model": "plain"}, "tools: the model's way of writing calls is not known"),
        ({"model": "odd"}, 'response_template: fields: "sources" is not supported'),
        ({"messages": history("{")}, "messages[2].tool_calls[0]: its arguments: not valid JSON"),
        ({"messages": history(json.dumps({"a": 2**70}))}, "does not fit in 64 bits"),
    ],
)
def test_refusals_name_their_cause(http, settings, words):
    body = {"model": "hermes", "messages": QUESTION, "tools": TOOLS} | settings
    response = http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


FUNCTION = {"name": "paint", "parameters": PAINT}
GREEDY = {"temperature": 0}


def same_chat(http):
    """The answer of a chat completion to the conversation that the other APIs are given."""
    tools = [{"type": "function", "function": FUNCTION}]
    settings = {"messages": history(ARGUMENTS), "tools": tools, "max_tokens": 12} | GREEDY
    return chat(http, "hermes", return_token_ids=True, **settings)[0]


def test_responses(http, client):
    items = [
        *QUESTION,
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "So"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Ok"}]},
        {"type": "function_call", "call_id": "c1", "name": "paint"}
        | {"arguments": json.dumps(ARGUMENTS)},
        {"type": "function_call_output", "call_id": "c1", "output": "done"},
        {"role": "user", "content": [{"type": "input_text", "text": "More"}]},
    ]
    tools = [{"type": "function"} | FUNCTION]
    response = client.responses.create(
        model="hermes",
        instructions="Obey",
        input=items,
        tools=tools,
        max_output_tokens=12,
        **GREEDY,
    )
    expected = same_chat(http)
    assert response.output_text == expected["message"]["content"]
    assert response.usage.input_tokens == len(expected["prompt_token_ids"])
    assert response.incomplete_details.reason == "max_output_tokens"

    for settings, kind in [
        (
            {"tools": [{"type": "function", "name": "wait"}], "tool_choice": "required"},
            "function_call",
        ),
        ({"reasoning": {"effort": "low"}, "max_output_tokens": 4}, "reasoning"),
        ({"max_output_tokens": 4}, "message"),
    ]:
        body = {"model": "thinker", "input": "Go", "parallel_tool_calls": False} | GREEDY | settings
        if kind == "function_call":
            body["model"] = "hermes"
        whole = Response.model_validate(http.post("/v1/responses", json=body).json())
        assert [item.type for item in whole.output] == [kind]
        text = http.post("/v1/responses", json=body | {"stream": True}).text
        read = TypeAdapter(ResponseStreamEvent).validate_json
        events = [read(line[6:]) for line in text.split("\n") if line.startswith("data: ")]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        [item] = events[-1].response.output
        streamed = "".join(event.delta for event in events if event.type.endswith(".delta"))
        for each in (item, whole.output[0]):
            assert streamed == (each.arguments if kind == "function_call" else each.content[0].text)


def test_messages(http, claude):
    said = [
        {"type": "thinking", "thinking": "So", "signature": ""},
        {"type": "text", "text": "Ok"},
        {"type": "tool_use", "id": "c1", "name": "paint", "input": ARGUMENTS},
    ]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "done"}
    conversation = {
        "model": "hermes",
        "system": [{"type": "text", "text": "Obey", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "paint", "input_schema": PAINT}],
        "messages": [
            *QUESTION,
            {"role": "assistant", "content": said},
            {"role": "user", "content": [result, {"type": "text", "text": "More"}]},
        ],
    }
    expected = same_chat(http)
    text, tokens = expected["message"]["content"], len(expected["prompt_token_ids"])
    assert claude.messages.count_tokens(**conversation).input_tokens == tokens
    conversation |= {"max_tokens": 12, "extra_body": GREEDY}
    with claude.messages.stream(**conversation) as stream:
        answers = [stream.get_final_message(), claude.messages.create(**conversation)]
    for answer in answers:
        assert ([block.text for block in answer.content], answer.stop_reason) == (
            [text],
            "max_tokens",
        )
        assert answer.usage.input_tokens + answer.usage.cache_read_input_tokens == tokens
        assert answer.usage.cache_read_input_tokens > 0

    stopped = claude.messages.create(stop_sequences=["never", text[-1]], **conversation)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", text[-1])
    conversation |= {"model": "thinker", "thinking": {"type": "adaptive"}}
    with claude.messages.stream(**conversation) as stream:
        [block] = stream.get_final_message().content
    assert block.thinking == claude.messages.create(**conversation).content[0].thinking != ""


IMAGE = [{"role": "user", "content": [{"type": "image", "source": {}}]}]


@pytest.mark.parametrize(
    ("path", "settings", "start"),
    [
        ("responses", {"previous_response_id": "r"}, "previous_response_id: is not supported"),
        ("responses", {"background": True}, "background: is not supported"),
        ("responses", {"input": [{"type": "item_reference", "id": "i"}]}, "input[0].type: "),
        ("responses", {"input": IMAGE}, "input[0].content[0].type: only text"),
        ("responses", {"input": [3]}, "input[0]: must be an object"),
        ("responses", {"tools": [{"type": "web_search"}]}, "tools[0].type: only function"),
        ("responses", {"max_output_tokens": 9999}, "max_output_tokens: the prompt is too long"),
        ("messages", {"messages": IMAGE}, 'messages[0].content[0].type: "image" is not supported'),
        ("messages", {"tools": [{"type": "bash_20250124"}]}, "tools[0].type: "),
        ("messages", {"mcp_servers": []}, "mcp_servers: is not supported"),
        ("messages", {"stop_sequences": [1]}, "stop_sequences: must be"),
    ],
)
def test_the_other_apis_refuse_by_name(http, path, settings, start):
    body = {"input": "Go"} if path == "responses" else {"messages": QUESTION, "max_tokens": 1}
    response = http.post(f"/v1/{path}", json=body | settings)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(start)
    assert response.json().get("type") == ("error" if path == "messages" else None)


def test_anthropic_errors(claude):
    request = {"messages": QUESTION, "max_tokens": 1}
    with pytest.raises(anthropic.AuthenticationError) as wrong_key:
        claude.with_options(api_key="wrong").messages.create(model="hermes", **request)
    assert wrong_key.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.NotFoundError) as unknown:
        claude.messages.create(model="absent", stream=True, **request)
    assert unknown.value.body["error"]["type"] == "not_found_error"
