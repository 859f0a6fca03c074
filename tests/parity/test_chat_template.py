"""Prompts against `apply_chat_template` of transformers.

LORAPLEX_CHAT_TEMPLATES names a folder of more *.jinja files to compare.
LORAPLEX_CHAT_ROUNDS multiplies the number of random cases.
"""

import json
import os
import random
import subprocess
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from support import random_jinja
from support.api import ROOT
from support.real_model import MODEL_ID
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast, ProcessorMixin

ROUNDS = int(os.environ.get("LORAPLEX_CHAT_ROUNDS", "1"))
OWN_TEMPLATES = sorted((ROOT / "tests/data/chat").glob("*.jinja"))
MORE_TEMPLATES = []
if more := os.environ.get("LORAPLEX_CHAT_TEMPLATES"):
    MORE_TEMPLATES = sorted(Path(more).glob("*.jinja"))
    assert MORE_TEMPLATES, f"{more} holds no *.jinja file"

CONTENTS = [
    "Hello!",
    "",
    " \n padded\u2003\x1c\n",
    "{{ 7 * 7 }} {% for %} {# '\" \\n %s {0}",
    "今日は 👩‍👧 é\u0301 ß \x00\x7f\u2028 <&>\r\n",
    "<think>\nHm.\n</think>\n\nYes. ",
    "a</think>b</think>\nc /no_think",
    "<tool_response>1</tool_response>",
    "<out>2</out>",
    "</s> CONTINUE_FINAL_MESSAGE_TAG again",
]
CHAT = [
    {"role": "user", "content": " Où est\tla gare?\n", "name": "Ada"},
    {"role": "assistant", "content": "Là."},
]


class Refused(str):
    """The message of an error, where a prompt could have been."""


class Pair:
    """Our renderer and transformers, with one template."""

    def __init__(self, process, folder):
        self.process, self.folder = process, folder
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>"
        )
        self.tokenizer.save_pretrained(folder)

    def ask(self, **request):
        self.process.stdin.write(json.dumps(request, default=str) + "\n")
        self.process.stdin.flush()
        answer = json.loads(self.process.stdout.readline())
        return Refused(answer["error"]) if "error" in answer else answer.popitem()[1]

    def load(self, source):
        self.tokenizer.chat_template = source
        (self.folder / "given.jinja").write_bytes(source.encode())
        return self.ask(file=self.folder / "given.jinja", folder=self.folder)

    def ours(
        self,
        messages=CHAT,
        add_generation_prompt=True,
        continue_final_message=False,
        fit=False,
        **rest,
    ):
        return self.ask(
            messages=messages,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            fit=fit,
            variables=rest,
        )

    def render(self, source, messages=CHAT, **options):
        loaded = self.load(source)
        return loaded if isinstance(loaded, Refused) else self.ours(messages, **options)

    def theirs(self, messages=CHAT, tokenizer=None, **options):
        tokenizer = self.tokenizer if tokenizer is None else tokenizer
        options.setdefault("add_generation_prompt", True)
        try:
            return tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:
            return Refused(error)

    def check(self, messages=CHAT, tokenizer=None, **options):
        """Says whether the conversation rendered."""
        # Twice, in case the template prints a time that has just changed.
        for _ in range(2):
            ours, theirs = (
                self.ours(messages, **options),
                self.theirs(messages, tokenizer, **options),
            )
            if agree(ours, theirs):
                return not isinstance(ours, Refused)
        pytest.fail(f"{ours!r:.2000}\n{theirs!r:.2000}\n{messages!r:.2000} {options}")


def agree(ours, theirs):
    return type(ours) is type(theirs) and (isinstance(ours, Refused) or ours == theirs)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    binary = ROOT / "bazel-bin/server/text/render_chat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([binary], **pipes) as process:
        yield Pair(process, tmp_path_factory.mktemp("chat"))
    assert process.returncode == 0


def conversation(rng, turns):
    roles = ["system"] * rng.randrange(2) + [("user", "assistant")[i % 2] for i in range(turns)]
    return [{"role": role, "content": rng.choice(CONTENTS)} for role in roles]


def check_conversations(pair, tokenizer=None):
    """Returns how many rendered, and how many both sides refused."""
    rng = random.Random(0)
    results = []
    for _ in range(100 * ROUNDS):
        messages = conversation(rng, rng.randint(1, 6))
        for message in messages:
            if rng.random() < 0.1:
                message["role"] = rng.choice(["system", "user", "tool", "ipython", "developer"])
            if rng.random() < 0.1:
                message["name"] = rng.choice(["Ada", ""])
        options = rng.choice([{}, {}, {"enable_thinking": False}, {"thinking": True}])
        if rng.random() < 0.5:
            options |= {
                "add_generation_prompt": False,
                "continue_final_message": rng.random() < 0.6,
            }
        results.append(pair.check(messages, tokenizer, **options))
    return results.count(True), results.count(False)


def test_smollm2_from_its_own_folder(pair):
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        path = try_to_load_from_cache(MODEL_ID, name) or hf_hub_download(MODEL_ID, name)
    assert pair.ask(folder=Path(path).parent) is True
    pair.tokenizer.chat_template = json.loads(Path(path).read_text())["chat_template"]
    assert check_conversations(pair) == (100 * ROUNDS, 0)


@pytest.mark.parametrize("path", OWN_TEMPLATES + MORE_TEMPLATES, ids=lambda path: path.stem)
def test_conversations(pair, path):
    assert pair.load(path.read_text()) is True
    rendered, refused = check_conversations(pair)
    long_one = pair.check(conversation(random.Random(0), 2001))
    # A published template may need tools, and so refuse every conversation on both sides.
    print(f"{path.stem}: {rendered} rendered, {refused} refused; the long one: {long_one}")
    if path in OWN_TEMPLATES:
        assert long_one and rendered > refused


def conversation_with_tools(rng):
    """Returns its messages and its tools."""
    values = [*CONTENTS, 0, -7, 1.0, 1e-7, True, None, [], [1, "a"], {"z": {}, "a": [None]}]

    def members(value):
        return {name: value() for name in rng.sample(["zone", "a", "é", "type"], rng.randrange(4))}

    def schema():
        kind = rng.choice(["string", "number", "object"])
        return {"type": kind, "description": rng.choice(CONTENTS), "default": rng.choice(values)}

    tools = []
    for name in ["f", "g"][: rng.randint(1, 2)]:
        parameters = {"type": "object", "properties": members(schema), "required": []}
        function = {"name": name, "description": "Does it.", "parameters": parameters}
        tools.append({"type": "function", "function": function})
    messages = conversation(rng, 1)
    for turn in range(rng.randrange(3)):
        said = {"role": "assistant", "content": rng.choice(["", "On it."]), "tool_calls": []}
        if rng.random() < 0.5:
            said["reasoning_content"] = said["reasoning"] = said["thinking"] = "Let me see."
        messages.append(said)
        for call_id in [f"call{turn}000{i}" for i in range(rng.randint(1, 2))]:
            function = {"name": "f", "arguments": members(lambda: rng.choice(values))}
            said["tool_calls"].append({"id": call_id, "type": "function", "function": function})
            messages.append({"role": "tool", "content": "17", "tool_call_id": call_id})
        if rng.random() < 0.3:
            thought = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "So.")
            messages += [{"role": "assistant", "content": "17."} | thought, CHAT[0]]
    return messages, tools


@pytest.mark.parametrize(
    "path", [ROOT / "tests/data/chat/tools.jinja", *MORE_TEMPLATES], ids=lambda path: path.stem
)
def test_conversations_with_tools(pair, path):
    assert pair.load(path.read_text()) is True
    rng = random.Random(0)
    for _ in range(50 * ROUNDS):
        messages, tools = conversation_with_tools(rng)
        options = rng.choice(
            [
                {},
                {"reasoning_effort": "high"},
                {"enable_thinking": False},
                {"enable_thinking": True, "thinking": True, "preserve_thinking": True},
                {"clear_thinking": False},
            ]
        )
        assert pair.check(messages, tools=tools, **options) or path in MORE_TEMPLATES


CALLS = "{% for m in messages %}{% for c in m.tool_calls CONDITION %}"
CALLS += "{{ c.function.name }}BODY{% endfor %}{% endfor %}"
BOTH = "{{ raise_exception('no') if m.content and m.thinking else m.thinking ~ '|' ~ m.content }}"


@pytest.mark.parametrize(
    ("condition", "body", "said", "expected"),
    [
        (
            "",
            "{{ [c.function.arguments, m.content, tools[0].function] }}",
            "",
            "f[{'é': 1}, '', {'name': 'f'}]",
        ),
        ("", "{{ m.thinking }}|{{ m.content }}", "Ok", "fHm|Ok"),
        ("", "{{ ':' + c.function.arguments + m.content }}", "", 'f:{"é": 1}'),
        ("if m.content is none", "{{ c.function.arguments }}", "", "f{'é': 1}"),
        ("if m.content is none", "{{ ':' + c.function.arguments }}", "", 'f:{"é": 1}'),
        ("", BOTH, "Ok", "fHm\nOk|"),
        ("", BOTH, [{"type": "text", "text": "Ok"}], "fHm\nOk|"),
        ("", "{{ '(' + tools[0].function.description + ')' }}", "", "f()"),
        (
            "",
            "{{ tools[0].function.parameters | tojson }}",
            "",
            'f{"type": "object", "properties": {}}',
        ),
    ],
    ids=range(9),
)
def test_calls_and_tools_are_changed_only_as_a_template_needs(
    pair, condition, body, said, expected
):
    pair.load(CALLS.replace("CONDITION", condition).replace("BODY", body))
    call = {"type": "function", "function": {"name": "f", "arguments": {"é": 1}}}
    message = {
        "role": "assistant",
        "content": said,
        "reasoning_content": "Hm",
        "tool_calls": [call],
    }
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert pair.ours([CHAT[0], message], fit=True, tools=tools) == expected


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def roles_that_take_parts(pair):
    """Those for which transformers prints the texts of both parts, and not the list's syntax."""
    question = [{"role": "user", "content": "Why?"}]
    tried = {"content": parts("Tic", "Tac")}
    chats = {
        "system": [tried | {"role": "system"}, *question],
        "user": [tried | {"role": "user"}],
        "assistant": [*question, tried | {"role": "assistant"}],
    }
    texts = {role: pair.theirs(chat) for role, chat in chats.items()}
    return {
        role
        for role, text in texts.items()
        if not isinstance(text, Refused) and "Tic" in text and "Tac" in text and "'Tic'" not in text
    }


@pytest.mark.parametrize("path", OWN_TEMPLATES + MORE_TEMPLATES, ids=lambda path: path.stem)
def test_parts_reach_a_template_that_prints_them_and_are_joined_for_any_other(pair, path):
    assert pair.load(path.read_text()) is True
    roles = roles_that_take_parts(pair)
    print(f"{path.stem} takes parts from {sorted(roles)}")
    if path in OWN_TEMPLATES:
        assert len(roles) == (3 if path.stem == "parts" else 0)
    rng = random.Random(0)
    for _ in range(50 * ROUNDS):
        sent = conversation(rng, rng.randint(1, 4))
        seen = []
        for message in sent:
            texts = rng.choices(CONTENTS, k=rng.randint(0, 3))
            if texts:
                message["content"] = parts(*texts)
            joined = texts and message["role"] not in roles
            seen.append(message | {"content": "\n".join(texts)} if joined else message)
        continues = rng.random() < 0.3
        options = {"add_generation_prompt": not continues, "continue_final_message": continues}
        assert agree(pair.ours(sent, **options), pair.theirs(seen, **options)), sent


@pytest.mark.parametrize(
    "otherwise", ["''", "content", "content | tojson", "content[0].text", "content + '!'"]
)
def test_parts_are_joined_where_a_list_would_be_lost_or_spelled_out(pair, otherwise):
    source = "{% set content = messages[0].content %}"
    source += "{{ content if content is string else " + otherwise + " }}"
    assert pair.render(source, [{"role": "user", "content": parts("a", "b")}]) == "a\nb"


def test_a_single_part_reaches_a_template_that_prints_only_the_first(pair):
    messages = [{"role": "user", "content": parts("a")}]
    assert pair.render("{{ messages[0].content[0].text }}", messages) == "a"


@pytest.mark.filterwarnings("ignore:invalid escape sequence", "ignore::SyntaxWarning")
@pytest.mark.parametrize(
    ("generate", "count"), [(random_jinja.expression, 500), (random_jinja.program, 60)]
)
def test_random_templates_render_alike_or_are_refused_as_unsupported(pair, generate, count):
    rng = random.Random(0)
    rendered, unsupported, wrong = 0, 0, []
    for _ in range(count * ROUNDS):
        source = generate(rng)
        if generate is random_jinja.expression:
            source = "{{ [" + source + "] }}" if rng.random() < 0.5 else "{{ " + source + " }}"
        ours = pair.render(source, **random_jinja.VARIABLES)
        theirs = pair.theirs(**random_jinja.VARIABLES)
        if agree(ours, theirs):
            rendered += not isinstance(ours, Refused)
        elif isinstance(ours, Refused) and ours.endswith("is not supported"):
            unsupported += 1
        else:
            wrong.append(repr((source, ours, theirs)))
    print(f"{rendered} rendered and {unsupported} unsupported of {count * ROUNDS}")
    assert not wrong, "\n".join(sorted(wrong, key=len)[:30])
    assert rendered > 0.7 * count * ROUNDS and unsupported < 0.03 * count * ROUNDS


@pytest.mark.parametrize(
    "source",
    [
        "",
        "a\n\n",
        "  {# note #}\n  {% if true: %}\r{{ {'a': {'b': '}} %}'}} }}\n\t{% endif %}  \n",
        "{{ 'one \\\ntwo\r\nthree' }}{{ [[1, 2]].0.1 }}{{ 1, }}{{ -3 | string }}",
        "{% for m in messages %}[{{ bos_token }}]{% endfor %}{% set bos_token = 1 %}",
        "{% for m in messages %}{% continue %}{% else %}no pass ended{% endfor %}",
        "{% for (a, b) in [[1, 2], 'xy'] if a %}{{ loop.previtem, loop is defined }}{% endfor %}",
        "{% set ns = namespace({'a': 1}, _b=2) %}{% set ns.a %}x{% endset %}{{ ns.a, ns._b }}",
        "{% if messages | select('none') %}a generator is true{% endif %}",
        "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(50) }}",
        "{{ strftime_now('%a %A %b %B %d %-d %e %F %j %m %y %Y %H:%M %p 100%% é') }}",
        "{{ -9223372036854775807 - 1 }} {{ 9007199254740993 > 9007199254740992.0 }} {{ -0.0 }}",
    ],
)
def test_corners(pair, source):
    assert pair.load(source) is True
    assert pair.check()


def test_every_character_is_stripped_quoted_and_cased_alike(pair):
    # These gained a capital or changed class after Python's version of Unicode.
    points = {*range(0x3100), *range(0xA640, 0xAC00), *range(0xFB00, 0x10500)}
    points -= {0x19B, 0x264, 0x295, 0xA7D3, 0xA7D5}
    known = [c for c in map(chr, sorted(points)) if unicodedata.category(c) != "Cn"]
    pair.load("""{% for c in messages[0].content %}{{ [c, c.strip(), c.splitlines()] }}
        {{- c | tojson(true) }}{{ c.upper() }}{{ ('aΣ' + c + 'a').lower() }}
        {{- c.title() if c.upper() | length == 1 }}{% endfor %}""")
    for start in range(0, len(known), 4000):
        assert pair.check([{"role": "user", "content": "".join(known[start : start + 4000])}])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% include 'other' %}", "the tag include is not supported"),
        ("{% raw %}{{ '{% endraw %}", "the tag raw is not supported"),
        ("{{ 'a' | center }}", 'the filter "center" is not supported'),
        ("{% if true %}{{ 1 is callable }}{% endif %}", 'the test "callable" is not supported'),
        ("{{ 'a'.zfill(3) }}", "the method zfill of a string is not supported"),
        ("{{ 2 ** 3 }}", "the operator ** is not supported"),
        ("{{ '%s' % 1 }}", "formatting a string with % is not supported"),
        ("{{ 'a' | safe + '<' }}", "+ on a string marked safe is not supported"),
        ("{{ 9223372036854775807 + 1 }}", "an integer of more than 64 bits is not supported"),
        ("{{ ''.__class__ }}", 'the attribute "__class__" of a string is not supported'),
        ("{% for m in messages %}{{ loop.cycle(1) }}{% endfor %}", "loop.cycle is not supported"),
        (
            "{% set g = [1] | select %}{{ g | list }}{{ g | list }}",
            "a second pass over a generator",
        ),
        ("{% if true %}", "expected endif, found the end of the template"),
        ("{{ 'a }}", "a string is never closed"),
        ("{% break %}", "break or continue outside a loop"),
        ("{{ 'a' + nobody }}", '+ does not apply to a string and the undefined "nobody"'),
        ("{{ raise_exception('No\\x1b[2J' + 'o' * 999) }}", "No\\x1b[2J" + "o" * 294 + "..."),
        ("{{ " + "(" * 9999 + ")" * 9999 + " }}", "nesting more than 128 deep"),
        ("{{ 1" + " + 1" * 9999 + " }}", "nesting more than 128 deep"),
        ("{% if 1 %}" * 9999, "nesting more than 128 deep"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "rendering recurses more than 512"),
        (
            "{% set n = namespace() %}{% for _ in range(9999) %}{% set n.a = [n.a] %}{% endfor %}"
            "{{ n.a }}",
            "rendering recurses more than 512",
        ),
        (
            "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "rendering takes more than 10004",
        ),
        ("{{ ('a' * 9999 * 999999) | length }}", "rendering takes more than 33563"),
        ("{{ 'a' * 9999 * 999 }}", "the output is longer than 1050"),
    ],
    ids=lambda text: text[:40],
)
def test_refusals_name_the_cause_and_the_line(pair, source, message):
    error = pair.render("{# one\n#}two {{ '\n' }}\r\n" + source)
    assert isinstance(error, Refused) and f": line 4: {message}" in error


def test_the_bounds_grow_with_the_conversation(pair):
    """Building the prompt piece by piece with a copy each time would pass them many times over."""
    pair.load((ROOT / "tests/data/chat/reasoning.jinja").read_text())
    many = [{"role": "user", "content": "word " * 20}] * 30_000
    assert pair.ours(many).count("word") == 600_000
    assert pair.ours([{"role": "user", "content": "word " * 600_000}]).count("word") == 600_000


def test_bad_requests_are_refused(pair):
    pair.load("{{ bos_token }}{{ messages[0].content }}")
    assert "at least one message" in pair.ours([])
    assert "add_generation_prompt" in pair.ours(continue_final_message=True)
    assert "drops the final" in pair.ours(add_generation_prompt=False, continue_final_message=True)
    assert pair.ours(tools="none") == 'template variable "tools": the name is reserved'
    assert pair.check(bos_token=None)


TOKENS = "{{ [bos_token, eos_token, pad_token, unk_token, tool_token, add_bos_token] }}"
OLD_TOKEN = {"__type": "AddedToken", "content": "<old>", "lstrip": False, "normalized": True}
NAMED = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TOKENS}]


def write_folder(folder, config=None, token_map=None, jinja=None):
    folder.mkdir(exist_ok=True)
    Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))
    if config is not None:
        config = {"tokenizer_class": "PreTrainedTokenizerFast"} | config
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if token_map is not None:
        (folder / "special_tokens_map.json").write_text(json.dumps(token_map))
    if jinja is not None:
        (folder / "chat_template.jinja").write_bytes(jinja)
    return folder


@pytest.mark.parametrize(
    "files",
    [
        ({"chat_template": TOKENS, "bos_token": OLD_TOKEN, "pad_token": None},),
        ({"chat_template": NAMED, "tool_token": "<t>", "add_bos_token": True},),
        ({"chat_template": TOKENS, "extra_special_tokens": {"tool_token": "<t>"}},),
        ({"chat_template": TOKENS, "eos_token": "a"}, {"eos_token": {"content": "b"}}),
        (
            {"chat_template": TOKENS, "eos_token": "a", "added_tokens_decoder": {}},
            {"eos_token": "b"},
        ),
        (
            {"chat_template": "no"},
            None,
            b"{% if 1 %}\r\n" + TOKENS.encode() + b"\r\n{% endif %}\r\n",
        ),
        ({"chat_template": TOKENS, "tokenizer_class": "LlamaTokenizerFast"},),
        ({"chat_template": TOKENS, "tokenizer_class": "GPT2Tokenizer"},),
        ({"chat_template": TOKENS, "tokenizer_class": "Qwen2Tokenizer", "unk_token": None},),
    ],
)
def test_folders_of_every_age(pair, tmp_path, files):
    assert pair.ask(folder=write_folder(tmp_path, *files)) is True
    assert pair.check(tokenizer=AutoTokenizer.from_pretrained(tmp_path))


def test_only_a_multimodal_model_uses_its_processors_template(pair, tmp_path):
    write_folder(tmp_path, {"chat_template": "the config's"}, jinja=b"the tokenizer's")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    of_processor = ProcessorMixin.get_processor_dict(tmp_path)[0]["chat_template"]
    of_tokenizer = AutoTokenizer.from_pretrained(tmp_path).chat_template
    assert of_processor != of_tokenizer
    # An adapter has no config.json.
    for config, expected in [
        (None, of_processor),
        ({"model_type": "gemma3_text"}, of_tokenizer),
        ({"model_type": "gemma3", "vision_config": {}}, of_processor),
    ]:
        if config:
            (tmp_path / "config.json").write_text(json.dumps(config))
        assert pair.ask(folder=tmp_path) is True
        assert pair.ours() == expected
    (tmp_path / "chat_template.json").write_text("{}")
    assert pair.ask(folder=tmp_path) == "chat_template.json: chat_template: not a string"


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("phi3", "GPT2Tokenizer"), ("qwen2", "LlamaTokenizer"), ("gemma2", None)],
)
def test_default_tokens_are_those_of_the_class_that_the_models_type_picks(
    pair, tmp_path, model_type, name
):
    write_folder(tmp_path, {"chat_template": TOKENS, "tokenizer_class": name})
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert pair.ask(folder=tmp_path) is True
    assert pair.check(tokenizer=AutoTokenizer.from_pretrained(tmp_path))


def test_an_adapter_takes_the_tokens_that_it_lacks_from_its_base(pair, tmp_path):
    base = write_folder(tmp_path / "base", {"bos_token": "<b>", "eos_token": "<e>"})
    assert pair.ask(folder=base) is False
    adapter = write_folder(tmp_path / "adapter")
    assert pair.ask(folder=adapter, base_folder=base) is False
    # With the byte order mark that Windows editors add.
    source = "{{ bos_token }}{{ eos_token }}".encode("utf-8-sig")
    write_folder(adapter, {"eos_token": "<mine>"}, jinja=source)
    assert pair.ask(folder=adapter, base_folder=base) is True
    assert pair.ours() == "<b><mine>"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (({"chat_template": NAMED[:1]},), "chat_template: neither a string nor a list with"),
        (({"chat_template": 7},), "chat_template: neither a string nor a list with"),
        (({"chat_template": "\n{{"},), "tokenizer_config.json: chat_template: line 2: a tag is"),
        ((None, None, "a".encode("utf-16")), "chat_template.jinja: not valid UTF-8"),
        ((None, None, b"a" * 300_000), "chat_template.jinja: larger than 262144 bytes"),
        ((None, [], b"a"), "special_tokens_map.json: not a JSON object"),
    ],
    ids=range(6),
)
def test_damaged_folders_are_refused(pair, tmp_path, files, message):
    assert message in pair.ask(folder=write_folder(tmp_path, *files))
