"""Ids and text against the `tokenizers` library, on a real tokenizer and on each family's shape."""

import json
import random
import shutil
import sys
import unicodedata
from pathlib import Path

import grpc
import pytest
from support.api import ROOT, fails_with, pb, prompt
from support.checkpoints import TINY, edit_json
from support.real_model import real_case
from support.server import refusal, serve
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre
from tokenizers.trainers import BpeTrainer

# The model has this many more ids than its tokenizer, as padded embeddings do.
SPARE_IDS = 5

TEXTS = [
    "",
    " ",
    "Hello, world! It's 3:45pm; they'RE sure we'll've paid $1,234,567.89 by 2031.",
    "  two leading spaces, three   inside,\ttabs\t\tand a trailing one ",
    "lines\r\nend\n\n\nin  \n  many ways \r",
    "def f(x):\n    return {k: v**2 for k, v in x.items() if k != '_'}  # a/b\n\n\tpass\n",
    'for (size_t i = 0; i < n; ++i) { std::cout << "HTTPServerID" << a[i]->b; }//\n/',
    "今天天气很好，我们去公园吧。日本語のテキスト、カタカナ。한국어 문장입니다.",
    "Привет, мир! Γειά σου. مرحبا ١٢٣ שָׁלוֹם नमस्ते दुनिया สวัสดี",
    "👩‍👩‍👧‍👦 🇨🇭 👍🏽 ❤️ 1️⃣ 🫠🦀🦀",
    "cafe\u0301 café \u212b \u1112\u1161\u11ab q\u0307\u0323 ﬁ ² Ⅷ ½ I'\u017f",
    "\u00a0no-break\u2003em\u3000wide\u180e \u180e\u200b\u2028\u0085\ufeff\x00\x1c\x7f\ufffd",
    "▁marks▁ ▁▁ Ġ Ċ <0x41> <0x0A>",
    "<s>start</s> <s> spaced </s></s>end<unk><|im_start|>user\nHi<|im_end|>\n<|im_",
    "[INST] ask [/INST]  <think>\n</think> a  <left>  <right>  b <both>\n<both> x<word> <word>.",
]
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]", "[/INST]"]
FLAGGED = [
    AddedToken("<think>", normalized=False),
    AddedToken("<think>\n<", normalized=False),
    AddedToken("</think>", normalized=True),
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
    AddedToken("<word>", single_word=True, normalized=False),
    AddedToken("cafe\u0301 c", normalized=True),
    AddedToken("\t\t", normalized=False),
]

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def template(single):
    return processors.TemplateProcessing(single=single, special_tokens=[("<s>", 1), ("</s>", 2)])


def byte_level(*splitters, use_regex=False, add_prefix_space=False):
    to_bytes = pre.ByteLevel(add_prefix_space=add_prefix_space, use_regex=use_regex)
    return {
        "pre_tokenizer": pre.Sequence([*splitters, to_bytes]),
        "decoder": decoders.ByteLevel(),
        "post_processor": processors.ByteLevel(),
    }


SENTENCEPIECE = {
    "model": {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
    "post_processor": template("<s> $A"),
    "decoder": decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    ),
}
SHAPES = {
    "llama2_and_mistral_v1": SENTENCEPIECE
    | {
        "normalizer": normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        ),
        "old_file": True,
    },
    "mistral_v3": SENTENCEPIECE
    | {"pre_tokenizer": pre.Metaspace(prepend_scheme="first", split=False)},
    "mistral_tekken": byte_level(pre.Split(Regex(TEKKEN_PATTERN), "isolated"))
    | {"model": {"ignore_merges": True}, "post_processor": template("<s> $A")},
    "llama3": byte_level(pre.Split(Regex(LLAMA3_PATTERN), "isolated"))
    | {
        "model": {"ignore_merges": True},
        "post_processor": processors.Sequence([processors.ByteLevel(), template("<s> $A")]),
    },
    "qwen": byte_level(pre.Split(Regex(QWEN_PATTERN), "isolated"))
    | {
        "model": {"continuing_subword_prefix": "", "end_of_word_suffix": ""},
        "normalizer": normalizers.NFC(),
    },
    "granite3": byte_level(pre.Digits(individual_digits=True), use_regex=True),
    "granite4": byte_level(pre.Split(Regex(LLAMA3_PATTERN), "removed", invert=True)),
    # The settings that no family above uses.
    "other_bytes": byte_level(
        pre.Split(Regex(r"[,;]\s?"), "removed"), pre.Digits(), use_regex=True, add_prefix_space=True
    ),
    "other_metaspace": {
        "model": {"unk_token": "<unk>", "fuse_unk": True},
        "pre_tokenizer": pre.Metaspace(),
        "decoder": decoders.Metaspace(),
        "post_processor": template("<s> $A </s>"),
    },
}


def train(folder, model=None, old_file=False, **components):
    model = model or {}
    tokenizer = Tokenizer(models.BPE(**model))
    for name, component in components.items():
        setattr(tokenizer, name, component)
    if isinstance(components["decoder"], decoders.ByteLevel):
        alphabet = {"initial_alphabet": pre.ByteLevel.alphabet()}
    else:
        alphabet = {"limit_alphabet": 120}
    trainer = BpeTrainer(vocab_size=1500, special_tokens=SPECIAL, show_progress=False, **alphabet)
    source = (ROOT / "proto/loraplex/v1/inference.proto").read_text().splitlines(keepends=True)
    tokenizer.train_from_iterator([*source, *TEXTS * 3], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))

    with edit_json(folder / "tokenizer.json") as document:
        bpe = document["model"]
        # No merge makes these words, so only ignore_merges reaches them.
        extra = ["Ġsure", "Ġquokka"]
        if model.get("byte_fallback"):
            extra += [f"<0x{byte:02X}>" for byte in range(256)]
        for token in extra:
            bpe["vocab"].setdefault(token, len(bpe["vocab"]))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(FLAGGED)
    tokenizer.save(str(folder / "tokenizer.json"))

    if old_file:
        with edit_json(folder / "tokenizer.json") as document:
            bpe = document["model"]
            bpe["merges"] = [" ".join(pair) for pair in bpe["merges"]]
            del bpe["ignore_merges"]
            document["added_tokens"][SPECIAL.index("</s>")]["normalized"] = True


def write_config(folder, vocab_size):
    config = TINY | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocab_size,
    }
    (folder / "config.json").write_text(json.dumps(config))


class Pair:
    """A server and the library, with one tokenizer."""

    def __init__(self, server, library):
        self.server, self.library = server, library

    def encode(self, text, special=True):
        request = pb.TokenizeRequest(text=text, omit_special_tokens=not special)
        return list(self.server.stub.Tokenize(request, timeout=60).token_ids)

    def check_encode(self, text, special=True):
        ids = self.encode(text, special)
        same = ids == self.library.encode(text, add_special_tokens=special).ids
        # Not compared in the assertion, where pytest would diff a million ids.
        assert same, ascii(text[:300])
        return ids

    def check_decode(self, ids):
        for skip in (False, True):
            request = pb.DetokenizeRequest(token_ids=ids, skip_special_tokens=skip)
            text = self.server.stub.Detokenize(request, timeout=60).text
            assert text == self.library.decode(ids, skip_special_tokens=skip), (ids, skip)


@pytest.fixture(scope="module", params=["smollm2", *SHAPES])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "smollm2":
        shutil.copy(real_case().model / "tokenizer.json", folder)
    else:
        train(folder, **SHAPES[request.param])
    library = Tokenizer.from_file(str(folder / "tokenizer.json"))
    write_config(folder, library.get_vocab_size() + SPARE_IDS)
    with serve(folder, random_weights=True) as server:
        yield Pair(server, library)


def only(*names):
    return pytest.mark.parametrize("pair", names, indirect=True)


def random_text(rng):
    def fragment():
        kind = rng.randrange(8)
        if kind == 0:
            return rng.choice([*SPECIAL, *(token.content for token in FLAGGED), " quokka"])
        if kind == 1:
            return "".join(rng.choices(" \n\r\t\u00a0\u180e▁_'sLl1", k=rng.randint(1, 4)))
        if kind == 2:
            return chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)]))
        if kind == 3:
            return rng.choice("aeoAᄀ가αカ") + chr(
                rng.choice([*range(0x300, 0x346), 0x1161, 0x3099])
            )
        text = rng.choice(TEXTS[2:])
        start = rng.randrange(len(text))
        return text[start : start + rng.randint(1, 10)]

    return "".join(fragment() for _ in range(rng.randint(1, 12)))


def test_prose_code_scripts_and_special_tokens(pair):
    for text in [*TEXTS, "\n".join(TEXTS), Path(__file__).read_text()]:
        for special in (True, False):
            pair.check_decode(pair.check_encode(text, special))


def test_random_unicode(pair):
    rng = random.Random(0)
    for _ in range(300):
        pair.check_encode(random_text(rng))


def test_random_ids_decode_alike_with_their_broken_characters(pair):
    rng = random.Random(0)
    size = pair.library.get_vocab_size()
    broken = [i for i in range(size) if "\ufffd" in pair.library.decode([i])] or [0]
    pools = [broken, broken, range(size), range(len(SPECIAL)), range(size - 12, size + SPARE_IDS)]
    for _ in range(100):
        pair.check_decode([rng.choice(rng.choice(pools)) for _ in range(rng.randint(0, 12))])


def test_generated_text_continues_its_prompt(pair):
    start = pair.library.encode("Hello", add_special_tokens=False).ids
    prompts = [prompt(start, temperature=5, seed=seed, max_tokens=24) for seed in range(8)]
    added = pair.library.get_added_tokens_decoder()
    for output in pair.server.generate(*prompts):
        ids = [i for i in output.token_ids if i not in added or not added[i].special]
        assert pair.library.decode(start) + output.text == pair.library.decode(start + ids)


@only("smollm2", "qwen", "mistral_tekken")
def test_every_character_is_classed_and_normalized_alike(pair):
    # Python's own tables are older than either side's, so unassigned characters are included.
    points = [*range(0x3400), *range(0xA000, 0xAC80), *range(0xF900, 0x12000)]
    points += [*range(0x16000, 0x17000), *range(0x1CC00, 0x1FC00), *range(0x2F800, 0x2FA20)]
    for start in range(0, len(points), 1000):
        characters = map(chr, points[start : start + 1000])
        pair.check_encode("".join(f" {c}e{c}'s\u0345{c}\u0334" for c in characters))


@only("qwen")
def test_every_decomposed_character_is_composed_alike(pair):
    characters = map(chr, range(sys.maxunicode // 8))
    parts = [unicodedata.normalize("NFD", c) for c in characters if unicodedata.decomposition(c)]
    # Pairs that compose since Unicode 16, and Hangul at the ends of its ranges.
    parts += ["\U000105d2\u0307", "\U00011382\U000113c9", "\U0001611e\U0001611e", "\U00016d67" * 2]
    parts += ["\uac00\u11a7", "\uac00\u11c3", "\u1112\u1175\u11c2", "\u1100\u0301\u1161"]
    pair.check_encode(" ".join(parts))


@only("smollm2", "mistral_v3", "qwen")
def test_long_runs_do_not_hang(pair):
    """A quadratic step would take many minutes on each of these."""
    letters = "".join(random.Random(0).choices("etaoinshr", k=500_000))
    for text in (letters, " " * 300_000 + "x", "a" + "\u0301\u0323" * 100_000):
        pair.check_encode(text)


@only("smollm2")
def test_text_that_cannot_fit_the_context_is_refused(pair):
    with fails_with(grpc.StatusCode.INVALID_ARGUMENT, "text"):
        pair.server.generate(prompt("a" * 1_000_000))


def test_settings_left_by_a_trainer_do_not_cut_or_pad_prompts(tmp_path):
    train(tmp_path, **SHAPES["llama3"])
    library = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    expected = library.encode(TEXTS[2]).ids
    library.enable_truncation(4)
    library.enable_padding(length=200)
    library.save(str(tmp_path / "tokenizer.json"))
    write_config(tmp_path, library.get_vocab_size())
    with serve(tmp_path, random_weights=True) as server:
        assert Pair(server, library).encode(TEXTS[2]) == expected


def test_another_kind_of_tokenizer_is_refused_by_name(tmp_path):
    Tokenizer(models.Unigram([("a", 0.0)])).save(str(tmp_path / "tokenizer.json"))
    write_config(tmp_path, 300)
    assert 'tokenizer.json: model: type "Unigram"' in refusal(tmp_path, random_weights=True)
