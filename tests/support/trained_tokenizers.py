"""Small tokenizers that are trained in the shape of each family's, and texts to try them on."""

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre
from tokenizers.trainers import BpeTrainer

from support.api import ROOT
from support.checkpoints import edit_json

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
QWEN35_PATTERN = QWEN_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(
    r"\s\p{L}", r"\s\p{L}\p{M}"
)
# Numbers, then Chinese and Japanese, then words and punctuation.
DEEPSEEK_PATTERNS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Tekken's, but a contraction stays with its word and digits go in threes.
O200K_PATTERN = TEKKEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
for word_end in (r"\p{M}]+|", r"\p{M}]*|"):
    O200K_PATTERN = O200K_PATTERN.replace(
        word_end, word_end[:-1] + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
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
GEMMA = SENTENCEPIECE | {
    "normalizer": normalizers.Replace(" ", "▁"),
    "decoder": decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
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
    "qwen3_5": byte_level(pre.Split(Regex(QWEN35_PATTERN), "isolated"))
    | {"normalizer": normalizers.NFC()},
    "gpt_oss": byte_level(pre.Split(Regex(O200K_PATTERN), "isolated"))
    | {"model": {"ignore_merges": True}},
    "deepseek_v3": byte_level(*(pre.Split(Regex(each), "isolated") for each in DEEPSEEK_PATTERNS))
    | {"normalizer": normalizers.Sequence([])},
    "granite3": byte_level(pre.Digits(individual_digits=True), use_regex=True),
    "granite4": byte_level(pre.Split(Regex(LLAMA3_PATTERN), "removed", invert=True)),
    "gemma2": GEMMA,
    "gemma3": GEMMA | {"pre_tokenizer": pre.Split(" ", "merged_with_previous")},
    "phi4_mini": byte_level(pre.Split(Regex(O200K_PATTERN), "removed", invert=True)),
    # The settings that no family above uses.
    "other_bytes": byte_level(
        pre.Split(Regex(r"[,;]\s?"), "removed"), pre.Digits(), use_regex=True, add_prefix_space=True
    ),
    # Gemma's normalizer leaves its Split no space to cut at.
    "other_splits": byte_level(pre.Split(" ", "merged_with_previous"), pre.Split("e.", "isolated")),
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
