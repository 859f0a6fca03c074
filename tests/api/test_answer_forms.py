"""Each family's way of answering, on a tiny model that has learnt some answers by heart."""

import json
import re
import shutil

import anthropic
import jsonschema
import openai
import pytest
import torch
from support.checkpoints import save_adapter, save_byte_tokenizer, save_checkpoint
from support.server import scratch_folder, serve
from support.web import ANY_PORT, http_client
from transformers import AutoModelForCausalLM, AutoTokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "coats": {"type": "integer", "minimum": 1, "maximum": 3},
        "dry-time": {"type": "array", "items": {"enum": ["a", 1]}, "maxItems": 2},
        "note": {"type": "string"},
    },
    "required": ["coats", "note"],
    "additionalProperties": False,
}
PAINT = {"name": "paint", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": each} for each in (PAINT, {"name": "wait"})]
STRICT = [{"type": "function", "function": PAINT | {"strict": True}}, TOOLS[1]]
FORM = {"type": "json_schema", "json_schema": {"name": "p", "schema": SCHEMA}}
ARGUMENTS = {"coats": 2, "note": "7"}
JSON = json.dumps(ARGUMENTS)
BOTH_CALLS = [("paint", ARGUMENTS), ("wait", {})]

NEXT = "<|end|><|start|>assistant"
TAGS = "<arg_key>coats</arg_key>\n<arg_value>2</arg_value>\n"
TAGS += "<arg_key>note</arg_key>\n<arg_value>7</arg_value>\n"
GLM_CALLS = f"<tool_call>paint\n{TAGS}</tool_call>\n<tool_call>wait\n</tool_call><|observation|>"
BEGIN, SEP, END = (f"<｜tool▁{name}｜>" for name in ("call▁begin", "sep", "call▁end"))

# Each has the signs of its chat template, the end of its prompt, and three pieces of an answer:
# the reasoning, a text that ends the answer, and calls.
FAMILIES = {
    "harmony": (
        "<|channel|>final<|message|>",
        "<|start|>assistant",
        f"<|channel|>analysis<|message|>Hm.{NEXT}",
        f"<|channel|>final<|message|>{JSON}<|return|>",
        f"<|channel|>commentary to=functions.paint <|constrain|>json<|message|>{JSON}<|call|>",
    ),
    "gemma4": (
        "<|channel> <channel|> <|tool_call>call:",
        "",
        "<|channel>thought\nHm.\n<channel|>",
        f"{JSON}<turn|>",
        '<|tool_call>call:paint{coats:2,note:<|"|>7<|"|>}<tool_call|>'
        "<|tool_call>call:wait{}<tool_call|><|tool_response>",
    ),
    "glm4.5": (
        "<think></think> <tool_call> <arg_key>",
        "",
        "\n<think>Hm.</think>\n",
        f"{JSON}<|user|>",
        GLM_CALLS,
    ),
    "glm4.7": (
        "<think> <tool_call> </arg_key><arg_value>",
        "<think>",
        "Hm.</think>",
        f"{JSON}<|user|>",
        GLM_CALLS.replace("\n", ""),
    ),
    "deepseek-r1": (
        f"</think> {BEGIN} ```json",
        "",
        "<think>\nHm.\n</think>\n\n",
        f"{JSON}<eos>",
        f"<｜tool▁calls▁begin｜>{BEGIN}function{SEP}paint\n```json\n{JSON}\n```{END}\n"
        f"{BEGIN}function{SEP}wait\n```json\n{{}}\n```{END}<｜tool▁calls▁end｜><eos>",
    ),
    "deepseek-v3.1": (
        f"<think> {BEGIN}",
        "<think>",
        "Hm.</think>",
        f"{JSON}<eos>",
        f"<｜tool▁calls▁begin｜>{BEGIN}paint{SEP}{JSON}{END}{BEGIN}wait{SEP}{{}}{END}"
        "<｜tool▁calls▁end｜><eos>",
    ),
    "qwen3.5": (
        "<think> <tool_call> <function= <parameter=",
        "<think>\n",
        "Hm.\n</think>\n\n",
        f"{JSON}<eos>",
        "<tool_call>\n<function=paint>\n<parameter=coats>\n2\n</parameter>\n"
        "<parameter=note>\n7\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=wait>\n\n</function>\n</tool_call><eos>",
    ),
}

# The question is one word, and a token. These are the answers.
LESSONS = {
    (name, f"[{name} {kind}]"): reasoning + ending
    for name, (_, _, reasoning, *endings) in FAMILIES.items()
    for kind, ending in zip(("text", "calls"), endings, strict=True)
}
ANALYSIS, _, CALL = FAMILIES["harmony"][2:]
LESSONS["harmony", "[preamble]"] = f"{ANALYSIS}<|channel|>commentary<|message|>Ok.{NEXT}{CALL}"
SPELLED = {"coats": 2, "note": "<|end|>"}
LESSONS["harmony", "[marker]"] = (
    f"<|channel|>final<|message|>{json.dumps(SPELLED).replace('<', '<@')}<|return|>"
)
LESSONS["harmony", "[broken]"] = (
    f"{ANALYSIS.replace('Hm.', '@é@')}<|channel|>final<|message|>Ok.<|return|>"
)
MARKERS = sorted({*re.findall(r"<[^<>=@]+>", "".join(LESSONS.values()))})
# Whole words keep the lessons short.
WORDS = [
    "analysis",
    "commentary",
    "assistant",
    "function",
    "paint",
    "coats",
    "note",
    "wait",
    "json",
]
WORDS += ["thought", "parameter="]


def template(name):
    signs, opening, *_ = FAMILIES[name]
    return "{# " + signs + " #}{{ messages[-1].content + " + json.dumps(opening) + " }}"


def teach(folder, tokenizer):
    def encode(text):
        # An @ cuts a marker into ordinary tokens, and an é between two loses its second byte.
        pieces = [(piece, tokenizer.encode(piece).ids) for piece in text.split("@")]
        return [token for piece, ids in pieces for token in (ids[:1] if piece == "é" else ids)]

    rows = [
        (encode(question + FAMILIES[name][1]), encode(answer))
        for (name, question), answer in LESSONS.items()
    ]
    tokens = torch.zeros(len(rows), max(len(a + b) for a, b in rows), dtype=torch.long)
    labels = torch.full_like(tokens, -100)
    for row, (prompt, answer) in enumerate(rows):
        tokens[row, : len(prompt + answer)] = torch.tensor(prompt + answer)
        labels[row, len(prompt) : len(prompt + answer)] = torch.tensor(answer)
    model = AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with torch.enable_grad():
        for _ in range(400):
            logits = model(tokens).logits[:, :-1].transpose(1, 2)
            losses = torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none")
            # Each token then has more than half of the probability.
            if losses.max() < 0.5:
                return model.save_pretrained(folder)
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
    pytest.fail("the model has not learnt its answers")


@pytest.fixture(scope="module")
def folder():
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    folder = save_checkpoint(scratch_folder(), vocab_size=384, eos_token_id=None, **sizes)
    tokenizer = save_byte_tokenizer(folder)
    special = [marker for marker in MARKERS if re.search(r"\||eos|arg_key", marker)]
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([marker for marker in MARKERS if marker not in special])
    tokenizer.add_tokens([*WORDS, *(question for _, question in LESSONS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    # No file names the other tokens that end an answer.
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<eos>", "tokenizer_class": "TokenizersBackend"})
    )
    (folder / "chat_template.jinja").write_text(template("harmony"))
    teach(folder, tokenizer)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def http(folder):
    """The model speaks Harmony, and an adapter that changes no weight has each other template."""
    adapters = scratch_folder()
    idle = save_adapter(folder, scratch_folder() / "idle", strength=0)
    templates = {name: template(name) for name in FAMILIES if name != "harmony"}
    templates["echo"] = (
        "{{ raise_exception([reasoning_effort, enable_thinking, thinking, "
        "messages[-2].thinking] | join(' ')) }}"
    )
    for name, text in templates.items():
        (shutil.copytree(idle, adapters / name) / "chat_template.jinja").write_text(text)
    flags = {"http_address": ANY_PORT, "dtype": "float32", "threads": 1}
    with (
        serve(folder, adapter_dir=adapters, served_model_name="harmony", **flags) as server,
        http_client(server.process) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client(http):
    url = http.base_url.join("/v1")
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0, http_client=http)


def ask(http, model, question, **settings):
    messages = [{"role": "user", "content": question}]
    body = {"model": model, "messages": messages, "max_tokens": 150, "temperature": 0} | settings
    response = http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def parts(choice):
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls") or []]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return message.get("reasoning"), message["content"] or None, calls, choice["finish_reason"]


@pytest.mark.parametrize("model", FAMILIES)
def test_answers_are_divided_and_a_grammar_allows_them_as_they_are(http, client, tokenizer, model):
    calls = BOTH_CALLS[:1] if model == "harmony" else BOTH_CALLS
    expected = {"text": ("Hm.", JSON, [], "stop"), "calls": ("Hm.", None, calls, "tool_calls")}
    for kind, settings in [
        ("text", {}),
        ("text", {"tools": STRICT}),
        ("text", {"tools": TOOLS, "tool_choice": "none"}),
        ("text", {"response_format": FORM}),
        ("text", {"tools": TOOLS, "response_format": FORM}),
        ("calls", {"tools": TOOLS}),
        ("calls", {"tools": STRICT}),
        ("calls", {"tools": TOOLS, "tool_choice": "required"}),
        ("calls", {"tools": TOOLS, "response_format": FORM}),
    ]:
        question = f"[{model} {kind}]"
        [choice] = ask(http, model, question, return_token_ids=True, **settings)
        assert tokenizer.decode(choice["token_ids"]) == LESSONS[model, question], settings
        assert parts(choice) == expected[kind], settings
    for kind, answer in expected.items():
        messages = [{"role": "user", "content": f"[{model} {kind}]"}]
        settings = {"tools": TOOLS, "temperature": 0}
        with client.chat.completions.stream(
            model=model, messages=messages, extra_body=settings
        ) as stream:
            stream.until_done()
            assert parts(stream.current_completion_snapshot.model_dump()["choices"][0]) == answer
    named = {"type": "function", "function": {"name": "paint"}}
    [choice] = ask(http, model, f"[{model} calls]", tools=TOOLS, tool_choice=named)
    assert parts(choice) == ("Hm.", None, calls[:1], "tool_calls")


@pytest.mark.parametrize("model", FAMILIES)
def test_random_tokens_under_a_grammar_are_valid(http, tokenizer, model):
    """Markers are likely, and so turn up inside reasoning and strings too."""
    likely = tokenizer.convert_tokens_to_ids([*MARKERS, '"', "}", "]"])
    noise = {
        "temperature": 50,
        "seed": 1,
        "n": 8,
        "max_tokens": 240,
        "logit_bias": dict.fromkeys(likely, 100),
    }
    for settings in ({"tools": TOOLS, "tool_choice": "required"}, {"response_format": FORM}):
        answers = [parts(choice) for choice in ask(http, model, "?", **noise, **settings)]
        ended = [answer for answer in answers if answer[-1] != "length"]
        assert len(ended) > 2
        for _, text, calls, _ in ended:
            if "tools" not in settings:
                jsonschema.validate(json.loads(text), SCHEMA)
                continue
            assert calls and not text
            for name, arguments in calls:
                jsonschema.validate(arguments, SCHEMA if name == "paint" else {"const": {}})


def test_half_a_character_stays_in_the_reasoning(http):
    assert parts(ask(http, "harmony", "[broken]")[0]) == ("\ufffd", "Ok.", [], "stop")


def test_a_harmony_marker_in_a_structured_text_is_data(http):
    [choice] = ask(http, "harmony", "[marker]", response_format=FORM)
    assert json.loads(choice["message"]["content"]) == SPELLED


@pytest.mark.parametrize("strict", [False, True])
def test_harmony_with_a_preamble_on_the_other_apis(http, client, strict):
    request = {"model": "harmony", "input": "[preamble]", "temperature": 0}
    request["tools"] = [{"type": "function", "strict": strict} | PAINT]
    with client.responses.stream(**request) as stream:
        responses = [stream.get_final_response(), client.responses.create(**request)]
    for response in responses:
        thought, said, call = response.output
        assert (thought.content[0].text, said.content[0].text) == ("Hm.", "Ok.")
        assert (call.name, call.arguments) == ("paint", JSON)

    request = {"model": "harmony", "max_tokens": 150, "extra_body": {"temperature": 0}}
    request["messages"] = [{"role": "user", "content": "[preamble]"}]
    request["tools"] = [{"name": "paint", "input_schema": SCHEMA, "strict": strict}]
    with anthropic.DefaultHttpxClient(trust_env=False) as own:
        claude = anthropic.Anthropic(base_url=str(http.base_url), api_key="unused", http_client=own)
        with claude.messages.stream(**request) as stream:
            messages = [stream.get_final_message(), claude.messages.create(**request)]
    for message in messages:
        thought, said, call = message.content
        assert (thought.thinking, said.text, call.input) == ("Hm.", "Ok.", ARGUMENTS)
        assert message.stop_reason == "tool_use"


def test_effort_and_earlier_reasoning_reach_the_template_from_each_api(http):
    user = {"role": "user", "content": "?"}
    said = {"role": "assistant", "content": "Ok"}
    item = {
        "type": "reasoning",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": "So"}],
    }
    blocks = [
        {"type": "thinking", "thinking": "So", "signature": ""},
        {"type": "text", "text": "Ok"},
    ]
    claude = {"messages": [user, said | {"content": blocks}, user], "max_tokens": 1}
    for path, body, seen in [
        (
            "chat/completions",
            {"messages": [user, said | {"reasoning": "So"}, user], "reasoning_effort": "none"},
            "none False False So",
        ),
        (
            "responses",
            {"input": [user, item, said, user], "reasoning": {"effort": "low"}},
            "low True True So",
        ),
        ("messages", claude | {"output_config": {"effort": "high"}}, "high True True So"),
        ("messages", claude | {"thinking": {"type": "disabled"}}, " False False So"),
    ]:
        response = http.post(f"/v1/{path}", json={"model": "echo"} | body)
        assert response.json()["error"]["message"].endswith(seen)


def test_a_length_that_gemmas_grammar_would_drop_is_refused(http):
    schema = {"properties": {"a": {"type": "string", "maxLength": 2}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    body = {"model": "gemma4", "messages": [{"role": "user", "content": "?"}], "tools": tools}
    response = http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert '"maxLength" cannot be enforced' in response.json()["error"]["message"]
