"""The parser of answers against `parse_response` of transformers.

LORAPLEX_ANSWER_ROUNDS multiplies the number of random answers.
"""

import copy
import json
import os
import random
import re
import subprocess
import time

import pytest
from support.api import ROOT
from transformers.utils.chat_parsing import parse_response

ROUNDS = int(os.environ.get("LORAPLEX_ANSWER_ROUNDS", "1"))
TYPES = {"n": "integer", "x": "number", "b": "boolean", "s": "string", "o": "object", "l": "array"}
SCHEMA = {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}
SCHEMA["properties"]["m"] = {"anyOf": [{"type": "integer"}, {"type": "null"}]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
VALUES = [7, -0.5, 2**100, True, None, "7", "1e3", "2.0", " 1_0 ", "None", "TRUE", "", "é 今\n}"]
VALUES += ['"\\', "  indented\n", {"z": [1, {}], "a": "b"}, [1, "[2]"], '{"k": 1}']
PROSE = ["Hello", " ", "\n", "\n\n", " wörld 👩‍👧.", "\u2003", "<", "{", "}", "[", '"', "a" * 50]


def as_json(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def as_tags(arguments, shape):
    bare = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    return "".join(shape.format(key, value) for key, value in bare.items())


def as_dialect(arguments, quote="<q>"):
    items = (
        f"{k}:{quote}{v}{quote}" if isinstance(v, str) else f"{k}:{json.dumps(v)}"
        for k, v in arguments.items()
    )
    return "{" + ",".join(items) + "}"


def hermes(name, arguments):
    return f"<tool_call>\n{as_json(name, arguments)}\n</tool_call>"


def qwen_xml(name, arguments):
    parameters = as_tags(arguments, "<parameter={}>\n{}\n</parameter>\n")
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def glm(name, arguments, end=""):
    shape = "<arg_key>{}</arg_key>" + end + "<arg_value>{}</arg_value>" + end
    return f"<tool_call>{name}{end}{as_tags(arguments, shape)}</tool_call>"


def gemma(name, arguments):
    return f"<|tool_call>call:{name}{as_dialect(arguments, GEMMA_QUOTE)}<tool_call|>"


def deepseek(head, tail):
    call = f"<｜tool▁call▁begin｜>{head}<｜tool▁sep｜>{tail}<｜tool▁call▁end｜>"
    return f"<｜tool▁calls▁begin｜>{call}<｜tool▁calls▁end｜>"


def harmony(name, arguments):
    header = CALL_HEADERS[len(arguments)].replace("NAME", name)
    return f"{NEXT}{header}<|message|>{json.dumps(arguments)}<|call|>"


GEMMA_QUOTE = '<|"|>'
NEXT = "<|end|><|start|>assistant"
ANALYSIS, PREAMBLE, FINAL = (
    f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final")
)
CALL_HEADERS = [
    "<|channel|>commentary to=functions.NAME <|constrain|>json",
    "<|channel|>commentary to=functions.NAME",
    " to=functions.NAME<|channel|>commentary json",
    " to=functions.NAME<|channel|>commentary <|constrain|>json",
    "<|channel|>commentary to=functions.NAME<|constrain|>json",
    "<|channel|>analysis to=functions.NAME code",
    " to=NAME<|channel|>analysis",
]
GEMMA = "<|channel> <channel|> <|tool_call>call:"
GLM = "<think></think> <tool_call> <arg_key>"
THINK = ["<think>", "</think>"]
NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
HERMES = '<think> <tool_call> \\"arguments\\":'
XML = "<think> <tool_call> <function= <parameter="

# Each has the signs of a chat template or else a response template's fields, the markers of its
# reasoning and any others, and a function that writes a call.
FORMS = {
    "hermes": (HERMES, THINK, hermes),
    "qwen xml": (XML, THINK, qwen_xml),
    "llama 3": (
        '<|start_header_id|> "parameters":',
        ["", "", "<|python_tag|>", "; "],
        lambda name, arguments: as_json(name, arguments, "parameters"),
    ),
    "mistral list": (
        "[TOOL_CALLS]",
        ["", ""],
        lambda name, arguments: f"[TOOL_CALLS] [{as_json(name, arguments)}, {as_json('g', {})}]",
    ),
    "mistral by name": (
        "[TOOL_CALLS] [ARGS] [THINK]",
        ["[THINK]", "[/THINK]"],
        lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}",
    ),
    "granite 3": (
        "<|start_of_role|> <|tool_call|> <think> <response>",
        [*THINK, "<response>", "</response>"],
        lambda name, arguments: f"<|tool_call|>[{as_json(name, arguments)}]",
    ),
    "glm 4.5": (GLM, THINK, lambda name, arguments: glm(name, arguments, "\n")),
    "glm 4.7": ("<think> <tool_call> </arg_key><arg_value>", THINK, glm),
    "gemma 4": (GEMMA, ["<|channel>thought\n", "<channel|>"], gemma),
    "deepseek r1": (
        "</think> <｜tool▁call▁begin｜> ```json",
        THINK,
        lambda name, arguments: deepseek(
            "function", f"{name}\n```json\n{json.dumps(arguments)}\n```"
        ),
    ),
    "deepseek v3.1": (
        "<think> <｜tool▁call▁begin｜>",
        THINK,
        lambda name, arguments: deepseek(name, json.dumps(arguments)),
    ),
    "harmony": (FINAL, [ANALYSIS, NEXT + FINAL, NEXT + PREAMBLE, NEXT], harmony),
    "own dialect": (
        {
            "thinking": {"open": ["<t>", "<t>:"], "close": "</t>"},
            "tool_calls": {
                "open_pattern": r"\s*call:(?P<name>\w+)",
                "close": "<end>",
                "repeats": True,
                "content": "json",
                "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]},
                "transform": NAMED,
            },
            "content": {"close_pattern": r"(?:<e>|<eos>)\s*|$"},
        },
        ["<t>", "</t>", "<t>:", "<e>"],
        lambda name, arguments: f"call:{name}{as_dialect(arguments)}<end>",
    ),
    "own look-ahead": (
        {
            "reasoning_content": {
                "open_pattern": r"(?:<t>)?(?=[\s\S]*?</t>)",
                "close_pattern": r"</t>\s*",
            },
            "tool_calls": {
                "open_pattern": r"<c>(?P<name>[^<\s]+)\s*",
                "close_pattern": r"</c>\s*",
                "repeats": True,
                "content": "xml-inline",
                "content_args": {
                    "tag_pattern": r"<k>(?P<key>[^<]+)</k>(?P<value>.*?)</v>",
                    "value_parser": {"name": "json", "args": {"allow_non_json": True}},
                    "merge_duplicates": True,
                },
                "transform": NAMED,
            },
            "content": {"close": "<e>", "content_args": {"strip": False}},
        },
        ["<t>", "</t>", "<e>"],
        lambda name, arguments: f"<c>{name} {as_tags(arguments, '<k>{}</k>{}</v>') * 2}</c>",
    ),
    "own lines": (
        {
            "thinking": {"open": "<t>", "close": "</t>", "repeats": True, "join": "|"},
            "content": {"open": "<say>", "close": "</say>"},
            "tool_calls": {
                "open_pattern": r"@(?P<name>\w+)\n",
                "close": "\n@@",
                "repeats": True,
                "content": "kv-lines",
                "content_args": {"kv_sep": "=", "value_parser": {"name": "text"}},
                "transform": NAMED,
            },
        },
        ["<t>", "</t>", "<say>", "</say>"],
        lambda name, arguments: f"@{name}\n" + as_tags(arguments, "{} = {}\n") + "@@",
    ),
    "own list": (
        {
            "content": {},
            "tool_calls": {
                "open": "<calls>",
                "close": "</calls>",
                "content": "json",
                "transform_each": True,
                "transform": {"function": {"name": "{tool}", "arguments": "{with.all}"}},
            },
        },
        ["", ""],
        lambda name, args: f"<calls>{json.dumps([{'tool': name, 'with': {'all': args}}])}</calls>",
    ),
}


class Parser:
    def __init__(self, process):
        self.process = process

    def ask(self, **request):
        self.process.stdin.write(json.dumps(request) + "\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())

    def choose(self, source):
        if isinstance(source, str):
            return self.ask(chat_template=source)
        own = json.dumps({"start_anchor": "<turn>", "fields": source})
        return self.ask(response_template=own, end_token="<e>")

    def parse(self, pieces, **options):
        answer = self.ask(pieces=list(pieces), **{"tools": {"f": SCHEMA}} | options)
        calls = [(name, json.loads(arguments)) for name, arguments in answer["calls"]]
        return answer["reasoning"], answer["text"], calls


@pytest.fixture(scope="module")
def parser():
    program = ROOT / "bazel-bin/server/text/answers/parse_answer"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program], text=True, **pipes) as process:
        yield Parser(process)
    assert process.returncode == 0


def random_answer(rng, markers, write_call):
    def prose():
        return "".join(rng.choices(PROSE, k=rng.randrange(4)))

    def call():
        names = rng.sample(list(SCHEMA["properties"]), rng.randrange(4))
        return write_call(rng.choice("ffg"), {name: rng.choice(VALUES) for name in names})

    parts = [markers[0], prose(), markers[1]] if rng.random() < 0.5 else []
    parts += [prose(), *(call() + rng.choice(["", "\n"]) for _ in range(rng.randrange(3)))]
    for _ in range(rng.choice([0, 0, 1, 3])):
        marker = rng.choice(markers)
        extra = rng.choice([marker, marker, marker[:-1], prose(), call()[: rng.randrange(40)]])
        parts.insert(rng.randrange(len(parts) + 1), extra)
    return "".join(parts)


def cuts(rng, text):
    places = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))
    return [text[a:b] for a, b in zip([0, *places], [*places, len(text)], strict=True)]


def theirs(text, template, prefix):
    """The parts by transformers, or None if a call is malformed.

    Every field is made to repeat, since of one that does not it keeps only the last region.
    """
    template = copy.deepcopy(template) | {"start_anchor": "<turn>"}
    for field in template["fields"].values():
        field["repeats"] = True
    # The built-in templates leave a list of calls as the model wrote it.
    if "transform" not in (calls := template["fields"]["tool_calls"]):
        function = {"name": "{name}", "arguments": "{arguments}"}
        calls |= {"transform_each": True, "transform": {"function": function}}
    try:
        message = parse_response(text, template, prefix=prefix, tools=TOOLS)
        regions = [c if isinstance(c, list) else [c] for c in message.pop("tool_calls", [])]
        functions = [call["function"] for region in regions for call in region]
        calls = [(function["name"], function["arguments"]) for function in functions]
    except (ValueError, KeyError, TypeError):
        return None
    if not all(isinstance(arguments, dict) for _, arguments in calls):
        return None

    def joined(value):
        return value if isinstance(value, str) else "\n".join(filter(None, value))

    content = joined(message.pop("content", ""))
    return joined(next(iter(message.values()), "")), content, calls


@pytest.mark.parametrize("name", FORMS)
def test_equals_transformers_however_the_answer_is_cut(parser, name):
    source, markers, write_call = FORMS[name]
    template = json.loads(parser.choose(source)["template"])
    rng = random.Random(name)
    compared = with_calls = 0
    for _ in range(300 * ROUNDS):
        text = random_answer(rng, markers, write_call)
        opened = markers[0] if rng.random() < 0.3 else ""
        if name == "own look-ahead" and markers[1] not in text:
            # It would be text, which transformers returns even if the prompt wrote it.
            opened = ""
        prompt = f"<turn>{markers[0]} earlier <turn>{opened}"
        ours = parser.parse([text], prompt=prompt)
        for pieces in (text, cuts(rng, text), cuts(rng, text)):
            assert parser.parse(pieces, prompt=prompt) == ours, pieces
        if expected := theirs(text, template, "<turn>" + opened):
            # As text, 1 differs from 1.0 and from true, and the order of keys counts.
            assert json.dumps(ours) == json.dumps(expected), (opened, text)
            compared += 1
            with_calls += bool(expected[2])
    assert compared > 150 * ROUNDS
    assert with_calls > 40 * ROUNDS


@pytest.mark.parametrize(
    "call",
    [
        '<tool_call>\n{"name": "f", "arguments": {"n": }}\n</tool_call>',
        '<tool_call>{"name": "f", "parameters": {"n": 1}}</tool_call>',
        '<tool_call>{"name": 3, "arguments": {}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {}}\0</tool_call>',
        "<tool_call>" + "[" * 100_000 + "</tool_call>",
        '<tool_call>{"name": "f", "argu',
    ],
    ids=range(7),
)
def test_a_malformed_call_comes_back_as_text(parser, call):
    parser.choose(HERMES)
    text = f" Well,\n{call} done. "
    assert parser.parse(text) == ("", text, [])
    assert parser.parse(hermes("g", {}) + text.lstrip()) == ("", text.lstrip(), [("g", {})])


def test_a_call_that_was_cut_short_is_text_unless_it_is_whole_json(parser):
    parser.choose(XML)
    text = qwen_xml("f", {"n": 1, "s": "long"}).partition("ng\n")[0]
    assert parser.parse(text, was_cut=True) == ("", text, [])
    parser.choose(HERMES)
    text = hermes("f", {"n": 1}).removesuffix("</tool_call>")
    assert parser.parse(text, was_cut=True) == ("", "", [("f", {"n": 1})])


def test_special_tokens_delimit_and_are_never_text(parser):
    parser.choose("[TOOL_CALLS] [ARGS] [THINK]")
    pieces = [["[THINK]"], "a", ["<unk>"], "b", ["[/THINK]"], "c", ["[ARGS]"], "d"]
    pieces += [["[TOOL_CALLS]"], "f", ["[ARGS]"], "{}", ["[TOOL_CALLS]"], "g", ["[ARGS]"], "{"]
    assert parser.parse(pieces) == ("ab", "cd\ng{", [("f", {})])


def tokens(text):
    """Cuts a text of Harmony into its special tokens and its other characters."""
    pieces = re.findall(r"<\|\w+\|>|.", text, re.DOTALL)
    return [[piece] if len(piece) > 1 else piece for piece in pieces]


@pytest.mark.parametrize("header", CALL_HEADERS)
def test_a_harmony_message_with_a_recipient_is_a_call(parser, header):
    parser.choose(FINAL)
    call = header.replace("NAME", "get-it.v2") + '<|message|>{"n": 1}'
    calls = [("get-it.v2", {"n": 1})]
    assert parser.parse(tokens(call)) == ("", "", calls)
    text = f"{ANALYSIS}Hm.{NEXT}{PREAMBLE}Wait.{NEXT}{ANALYSIS}So.{NEXT}{call}<|call|>"
    assert parser.parse(tokens(text)) == ("Hm.\nSo.", "Wait.", calls)


def test_no_part_of_a_harmony_header_is_text_wherever_the_answer_is_cut(parser):
    parser.choose(FINAL)
    start = f"{ANALYSIS}1{NEXT}{PREAMBLE}2{NEXT}"
    for ending in ("<|channel|>final <|constrain|>json", CALL_HEADERS[0], CALL_HEADERS[2]):
        # Each word of a header is a token.
        words = re.findall(r"<\|\w+\|>| ?\w+|.", start + ending)
        for count in range(len(words) + 1):
            pieces = [[word] if word[0] == "<" else word for word in words[:count]]
            expected = ("1" * ("1" in pieces), "2" * ("2" in pieces), [])
            assert parser.parse(pieces, was_cut=True) == expected, pieces


def test_harmony_text_is_not_held_back_and_needs_no_header(parser):
    parser.choose(FINAL)
    text = " Set to=functions.f first. "
    assert parser.ask(pieces=tokens(FINAL + text))["bytes_before_end"] == len(text)
    assert parser.parse(text) == ("", text, [])


def test_a_response_template_does_not_replace_harmony(parser):
    own = json.dumps({"start_anchor": "<turn>", "fields": {"content": {}}})
    assert parser.ask(response_template=own, chat_template=FINAL) == parser.choose(FINAL)


def test_gemmas_keys_need_not_be_words(parser):
    parser.choose(GEMMA)
    text = '<|tool_call>call:a-b{-i:true, file path :[{$x:"a,b:c"},<|"|>{d:"\\<|"|>]}<tool_call|>'
    arguments = {"-i": True, "file path": [{"$x": "a,b:c"}, '{d:"\\']}
    assert parser.parse(text) == ("", "", [("a-b", arguments)])


def test_what_the_prompt_wrote_is_not_returned(parser):
    parser.choose(HERMES)
    assert parser.parse("a</think> b", prompt="Q<think>\n") == ("a", "b", [])
    assert parser.parse("a</think> b", prompt="<think> is a tag. A:") == ("", "a</think> b", [])
    assert parser.parse(" b</think>c", continued="<think>a") == (" b", "c", [])
    assert parser.parse(" b", continued=hermes("f", {}) + "a ") == ("", " b", [])


def test_text_and_reasoning_are_not_held_back(parser):
    parser.choose(HERMES)
    assert parser.ask(pieces=list("<think>abc"))["bytes_before_end"] == 3
    assert parser.ask(pieces=list("abc <b> d <tool_"))["bytes_before_end"] == len("abc <b> d")


def test_casts_follow_references_and_keep_every_digit(parser):
    parser.choose(XML)
    optional = {"anyOf": [{"$ref": "#/$defs/P"}, {"type": "null"}]}
    schema = {"$defs": {"P": {"type": "object"}}, "properties": {"p": optional, "e": {"enum": [1]}}}
    schema["properties"]["x"] = {"type": "number"}
    arguments = {"p": {"a": 1}, "e": 1, "x": 10**30}
    assert parser.parse(qwen_xml("f", arguments), tools={"f": schema})[2] == [("f", arguments)]


@pytest.mark.parametrize("name", FORMS)
def test_time_is_linear(parser, name):
    source, markers, write_call = FORMS[name]
    parser.choose(source)
    call = write_call("f", {"s": "VALUE"})
    start, end = call.split("VALUE", 1)
    size = 100_000
    # If each piece were to read the text before it, one of these would take minutes.
    began = time.monotonic()
    for text in (" " * size + "x", markers[0] + " " * size, start + " " * size + end):
        parser.parse(text[i : i + 4] for i in range(0, len(text), 4))
    for unit in (call, start, start[:14]):
        parser.parse([unit * (size // len(unit))])
    assert time.monotonic() - began < 30


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"citations": {"open": "<c>"}}, '"citations" is not supported'),
        ({"content": {"content": "json"}}, "fields.content: must be text"),
        ({"content": {"close_pattern": "("}}, "fields.content: close: bad regex"),
        ({"content": {}, "thinking": {}}, "only one may be without open"),
        ({"tool_calls": {"open": "<c>", "content": "yaml"}}, 'unknown content parser "yaml"'),
    ],
)
def test_a_template_that_cannot_be_followed_is_refused(parser, fields, cause):
    assert cause in parser.choose(fields)["error"].replace("\\", "")


def test_a_grammar_is_made_only_for_calls_that_the_template_reads(parser):
    plain = {"open": "<c>", "close": "</c>", "content": "json"}
    assert parser.choose({"tool_calls": plain, "content": {"close": "<e>"}})["call_syntax"]
    assert not parser.choose(FORMS["own dialect"][0])["call_syntax"]
