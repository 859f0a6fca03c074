"""Ids and text against the `tokenizers` library, on a real tokenizer and on each family's shape."""

import json
import random
import shutil
import sys
import unicodedata
from pathlib import Path

import grpc
import pytest
from support.api import fails_with, pb, prompt
from support.checkpoints import TINY
from support.real_model import real_case
from support.server import refusal, serve
from support.trained_tokenizers import SHAPES, SPECIAL, TEXTS, random_text, train
from tokenizers import Tokenizer, models

# The model has this many more ids than its tokenizer, as padded embeddings do.
SPARE_IDS = 5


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
