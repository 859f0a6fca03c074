"""Every kind of PEFT adapter gives PEFT's answer, in one batch with all the others."""

import functools
import json
import shutil
from contextlib import ExitStack

import grpc
import pytest
import torch
from peft import PeftModel
from support import same_bits
from support.adapter_kinds import (
    BASE_TOKENS,
    BASES,
    ENLARGED,
    EVERYTHING,
    INVOCATION,
    Kinds,
    kinds_case,
    merged,
    mix,
)
from support.api import fails_with, prompt, random_tokens, scored_prompt
from support.checkpoints import ADAPTER_CONFIG, ADAPTER_WEIGHTS, edit_json, edit_tensors
from support.dense_models import VOCABULARY
from support.moe_models import DOWN, GATE_UP
from support.parity import LEAST_EFFECT, assert_numbers_match, assert_output_matches
from support.server import serve

INVALID = grpc.StatusCode.INVALID_ARGUMENT
ONE_RANK = {}
TWO_RANKS = {"tensor_parallel": 2}
LAYOUTS = pytest.mark.parametrize("flags", [ONE_RANK, TWO_RANKS], ids=["one_rank", "two_ranks"])


@pytest.fixture(scope="module")
def server_of():
    """Starts one server for each base and set of flags, and keeps it."""
    with ExitStack() as stack:

        @functools.cache
        def start(base, **flags):
            case = kinds_case(base)
            flags = {"adapter_dir": case.adapter_dir, "dtype": "float32", "threads": 1} | flags
            return stack.enter_context(serve(case.model, **flags))

        yield start


def beside(base):
    """Adapters for a running server that stay out of the batch of all kinds."""
    case = kinds_case(base)
    return Kinds(case.model, case.adapter_dir)


def moved(case, tokens, name, other):
    return (case.oracle.scores(tokens, name) - case.oracle.scores(tokens, other)).abs().mean()


@pytest.mark.parametrize(
    ("base", "flags"),
    [
        *((base, flags) for base in BASES for flags in (ONE_RANK, TWO_RANKS)),
        ("moe", {"tensor_parallel": 2, "expert_parallel": True}),
        ("untied", {"backend": "reference"}),
        ("moe", {"backend": "reference"}),
    ],
    ids=str,
)
def test_all_kinds_share_a_batch(server_of, base, flags):
    case, server = kinds_case(base), server_of(base, **flags)
    requests = case.mixed_batch()
    for request, output in zip(requests, server.generate(*requests), strict=True):
        assert len(output.token_ids) == request.sampling.max_tokens
        assert_numbers_match(case, request.adapter_id, request, output)
    assert server.stats().max_step_adapters >= len(case.adapters)


@pytest.mark.parametrize("base", BASES)
def test_each_kind_matters(base):
    """Shows that a server that applied only the LoRA pairs would fail the test above."""
    case = kinds_case(base)
    for name in case.adapters:
        if any(kind in name for kind in ("dora", "bias", "saved", "tokens")):
            assert case.effects[name] > LEAST_EFFECT, name


@pytest.mark.parametrize("name", ["tying_lora", "tying_lora_pattern", "tying_saved"])
def test_ensure_weight_tying_alone_decides_whether_the_head_follows(server_of, name):
    case, tokens = kinds_case("tied"), random_tokens(40)
    for tying in (True, False):
        folder = shutil.copytree(case.adapter_dir / name, case.adapter_dir / f"{name}_{tying}")
        # PEFT does without the head's copy of a shared pair, but not of a shared table.
        if not (tying and name == "tying_saved"):
            with edit_tensors(folder / ADAPTER_WEIGHTS) as tensors:
                for key in [key for key in tensors if "lm_head" in key]:
                    del tensors[key]
        with edit_json(folder / ADAPTER_CONFIG) as config:
            config["ensure_weight_tying"] = tying
        request = scored_prompt(tokens, folder.name)
        assert_output_matches(case, request, server_of("tied").generate(request)[0])
    assert moved(case, tokens, f"{name}_True", f"{name}_False") > LEAST_EFFECT


@pytest.mark.parametrize("base", ["tied", "moe"])
def test_same_bits_alone_or_batched(server_of, base):
    requests = kinds_case(base).mixed_batch()
    # On two servers, so that neither finds the prompts in its prefix cache.
    expected = same_bits.alone(server_of(base, dtype="bfloat16"), requests)
    assert server_of(base, dtype="bfloat16", threads=2).generate(*requests) == expected


@LAYOUTS
def test_each_prompt_has_its_own_vocabulary(server_of, flags):
    case, server = kinds_case("tied"), server_of("tied", **flags)
    sizes = {"": BASE_TOKENS, "enlarged_tokens": ENLARGED, "shrunk": 290, "shrunk_dora": 120}
    requests = [prompt([1], name, max_tokens=150, temperature=50, seed=1) for name in sizes]
    for (name, size), output in zip(sizes.items(), server.generate(*requests), strict=True):
        assert size - 15 < max(output.token_ids) < size
        scores = case.oracle.scores([1, *output.token_ids], name)
        assert output.logprobs == pytest.approx(scores.tolist(), abs=1e-3)
        server.generate(prompt([size - 1], name, stop_token_ids=[size - 1]))
        with fails_with(INVALID, "prompts[1]", "token_ids", str(size)):
            server.generate(prompt([1], "enlarged"), prompt([1, size], name))


@pytest.mark.parametrize(
    "flags", [ONE_RANK, {"tensor_parallel": 2, "max_step_tokens": 13}], ids=str
)
def test_activated_lora_starts_at_the_last_invocation(server_of, flags):
    case, server = kinds_case("untied"), server_of("untied", **flags)
    start, middle, end = (random_tokens(count) for count in (37, 30, 25))
    twice = [*start, *INVOCATION, *middle, *INVOCATION, *end]
    never = [*start, *INVOCATION[:2]]
    prompts = [twice, never, [*INVOCATION, *end], [*start, *INVOCATION], INVOCATION]
    # The chunks' edges fall before, inside and after an invocation.
    prompts += [[*random_tokens(count), *INVOCATION, 1] for count in range(10, 15)]
    for name in ("activated", "activated_head"):
        requests = [scored_prompt(tokens, name) for tokens in prompts]
        outputs = [*server.generate(*requests[:5]), *(server.generate(r)[0] for r in requests[5:])]
        for request, output in zip(requests, outputs, strict=True):
            assert_numbers_match(case, name, request, output)

        plain = server.generate(scored_prompt(twice), scored_prompt(never))
        assert list(outputs[1].logprobs) == same_bits.as_promised(server, plain[1].logprobs)
        before = len(twice) - len(end) - len(INVOCATION)
        unadapted = same_bits.as_promised(server, plain[0].prompt_logprobs[:before])
        assert outputs[0].prompt_logprobs[:before] == unadapted
        assert moved(case, twice, name, "") > LEAST_EFFECT


def assert_mixes_match(server, case, mixes, combine):
    """All in one batch, with one of the adapters alone. `combine` makes the oracle's model."""
    tokens = random_tokens(40)
    requests = [mix(tokens, **weights) for weights in mixes]
    single = scored_prompt(tokens, next(iter(mixes[0])))
    *outputs, last = server.generate(*requests, single)
    assert_output_matches(case, single, last)
    for weights, request, output in zip(mixes, requests, outputs, strict=True):
        case.oracle.use(str(weights), combine(case, weights))
        assert_numbers_match(case, str(weights), request, output)
        for name in weights:
            assert moved(case, tokens, str(weights), name) > LEAST_EFFECT
        (alone,) = server.generate(request)
        assert list(alone.logprobs) == same_bits.as_promised(server, output.logprobs)


def concatenated(case, weights):
    first, *others = weights
    model = PeftModel.from_pretrained(case.fresh_base(), case.adapter_dir / first, first)
    for name in others:
        model.load_adapter(case.adapter_dir / name, name)
    model.add_weighted_adapter(list(weights), list(weights.values()), "sum", "cat")
    model.set_adapter("sum")
    return model


@functools.cache
def parts_of_mixes(base):
    case = beside(base)
    if base == "moe":
        case.add("a", target_modules=["embed_tokens"], target_parameters=[GATE_UP, DOWN])
        case.add("b", r=7, target_parameters=[DOWN, "gate.weight"])
        case.add("c", r=2, target_modules=["k_proj"], lora_bias=True)
    else:
        case.add("a", target_modules=EVERYTHING)
        case.add("b", r=19, lora_alpha=3, target_modules=["embed_tokens", "v_proj", "down_proj"])
        case.add("c", r=2, target_modules=["k_proj", "up_proj", "lm_head"], use_rslora=True)
    return case


MIXES = [{"a": 0.7, "b": 0.5}, {"b": 0.7, "a": 0.5}, {"c": -0.6, "b": 1.5, "a": 1}, {"b": 0.3}]


@pytest.mark.parametrize(
    ("base", "flags"), [("untied", ONE_RANK), ("untied", TWO_RANKS), ("tied", TWO_RANKS)], ids=str
)
def test_mix_equals_the_concatenated_adapter(server_of, base, flags):
    assert_mixes_match(server_of(base, **flags), parts_of_mixes(base), MIXES, concatenated)


@LAYOUTS
def test_mix_of_expert_adapters(server_of, flags):
    assert_mixes_match(server_of("moe", **flags), parts_of_mixes("moe"), MIXES, merged)


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("dora", "DoRA"),
        ("bias_all", "bias"),
        ("saved_final_norm", "modules_to_save"),
        ("saved_head", "modules_to_save"),
        ("tokens_list", "trainable tokens"),
        ("enlarged", "vocabulary"),
        ("shrunk", "vocabulary"),
        ("activated", "activated LoRA"),
    ],
)
def test_kind_without_a_sum_is_refused_in_a_mix(server_of, name, phrase):
    with fails_with(INVALID, "prompts[0]", name, phrase):
        server_of("untied").generate(mix([1], plain=0.7, **{name: 0.5}))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_rows_that_differ_from_the_base_take_memory(server_of, dtype):
    server = server_of("tied", **{"dtype": dtype} if dtype == "bfloat16" else {})
    saved = beside("tied").add(f"tables_{dtype}", target_modules=VOCABULARY)

    def cost(name, change):
        folder = shutil.copytree(saved, saved.with_name(f"{saved.name}_{name}"))
        with edit_tensors(folder / ADAPTER_WEIGHTS) as tensors:
            tables = [key for key in tensors if key.endswith("base_layer.weight")]
            assert len(tables) == 2
            for key in tables:
                change(tensors, key)
        before = server.stats().loaded_adapter_bytes
        server.generate(prompt([1], folder.name))
        return server.stats().loaded_adapter_bytes - before

    without = cost("without", dict.pop)
    assert cost("equal", dict.get) == without > 0
    one_row = cost("one_row", lambda tensors, key: tensors[key][5].add_(1)) - without
    all_rows = cost("all_rows", lambda tensors, key: tensors[key].add_(1)) - without
    assert 0 < one_row < all_rows / 5


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"modules_to_save": ["down_proj"]}, ["modules_to_save", "down_proj"]),
        # PEFT saves no head here, and would make up its added rows anew at every load.
        ({"vocabulary": ENLARGED, "target_modules": ["embed_tokens"]}, ["lm_head", "enlarges"]),
        ({"alora_invocation_tokens": INVOCATION, "modules_to_save": ["norm"]}, ["alora", "norm"]),
        ({"alora_invocation_tokens": INVOCATION, "bias": "all"}, ["alora", "bias"]),
        ({"alora_invocation_tokens": [BASE_TOKENS]}, ["alora_invocation_tokens", "vocabulary"]),
    ],
    ids=str,
)
def test_what_cannot_be_applied_is_refused(server_of, options, phrases):
    case = beside("untied")
    folder = case.add(f"x{len(list(case.adapter_dir.iterdir()))}", **options)
    with fails_with(INVALID, *phrases):
        server_of("untied").generate(prompt([1], folder.name))


@pytest.mark.parametrize(
    ("base", "name", "fields", "phrase"),
    [
        ("untied", "activated", {"task_type": None}, "task_type"),
        ("untied", "dora", {"alora_invocation_tokens": INVOCATION}, "DoRA"),
        ("untied", "plain", {"alora_invocation_tokens": INVOCATION}, "embedding"),
        ("moe", "plain", {"alora_invocation_tokens": INVOCATION}, "target_parameters"),
        ("moe", "plain", {"use_dora": True}, "use_dora"),
        ("untied", "dora", {"use_dora": False}, "use_dora"),
        ("untied", "dora", {"lora_bias": True}, "lora_bias"),
        ("untied", "lora_bias", {"lora_bias": False}, "lora_bias"),
        ("untied", "tokens_list", {"trainable_token_indices": None}, "trainable_token_indices"),
        ("untied", "tokens_list", {"trainable_token_indices": [1, 2, 3, 307]}, "vocabulary"),
        ("untied", "tokens_list", {"trainable_token_indices": [1, 2, 3]}, "shape"),
    ],
    ids=str,
)
def test_config_at_odds_with_its_tensors_is_refused(server_of, base, name, fields, phrase):
    adapters = kinds_case(base).adapter_dir
    folder = shutil.copytree(adapters / name, adapters / f"x{len(list(adapters.iterdir()))}")
    with edit_json(folder / ADAPTER_CONFIG) as config:
        config.update(fields)
    with fails_with(INVALID, phrase):
        server_of(base).generate(prompt([1], folder.name))


def as_trainer_checkpoint(folder):
    for name in ["optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"]:
        torch.save({"step": 500}, folder / name)
    for name in ["trainer_state.json", "tokenizer_config.json", "special_tokens_map.json"]:
        (folder / name).write_text("{}")
    (folder / "added_tokens.json").write_text(json.dumps({"<tool>": BASE_TOKENS}))
    # TRL keeps its reference adapter in a folder of its own, and macOS leaves these.
    shutil.copytree(folder.with_name("plain"), folder / "ref")
    (folder / f"._{ADAPTER_WEIGHTS}").write_bytes(b"\0\5\26\7")


def as_hub_snapshot(folder):
    repository = folder.with_name("models--org--name")
    snapshot = repository / "snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    for file in list(folder.rename(repository / "blobs").iterdir()):
        blob = file.rename(file.with_name(file.name.encode().hex()))
        (snapshot / file.name).symlink_to(f"../../blobs/{blob.name}")
    folder.symlink_to(snapshot)


def as_kubernetes_volume(folder):
    files = list(folder.iterdir())
    version = folder / "..2026_01_02_03_04_05.678"
    version.mkdir()
    (folder / "..data").symlink_to(version.name)
    for file in files:
        file.rename(version / file.name).chmod(0o444)
        file.symlink_to(f"..data/{file.name}")


def as_saved_on_windows(folder):
    with edit_json(folder / ADAPTER_CONFIG) as config:
        config["base_model_name_or_path"] = "C:\\Users\\Zoë\\model"
    text = json.dumps(config, indent=4, ensure_ascii=False)
    (folder / ADAPTER_CONFIG).write_text(text, encoding="utf-8-sig", newline="\r\n")


def as_from_an_old_peft(folder):
    with edit_json(folder / ADAPTER_CONFIG) as config:
        kept = ["bias", "lora_alpha", "modules_to_save", "peft_type", "r", "target_modules"]
        old = {key: config[key] for key in kept}
        config.clear()
        config.update(old, enable_lora=None, merge_weights=False, fan_in_fan_out=False)
    # Without the extra copies of the tables that later releases save.
    with edit_tensors(folder / ADAPTER_WEIGHTS) as tensors:
        for key in [key for key in tensors if "original_module" in key or "modules_to_save" in key]:
            del tensors[key]


def as_from_a_newer_peft(folder):
    with edit_json(folder / ADAPTER_CONFIG) as config:
        config.update(peft_version="1.4.0.dev0@abc123", new_config=None, use_new=False, new_map={})


@pytest.mark.parametrize(
    "rework",
    [
        as_trainer_checkpoint,
        as_hub_snapshot,
        as_kubernetes_volume,
        as_saved_on_windows,
        as_from_an_old_peft,
        as_from_a_newer_peft,
    ],
)
def test_folders_as_people_have_them(server_of, rework):
    case, name = kinds_case("untied"), "enlarged_saved"
    rework(shutil.copytree(case.adapter_dir / name, case.adapter_dir / rework.__name__))
    request = scored_prompt(case.tokens(name), rework.__name__)
    assert_numbers_match(case, name, request, server_of("untied").generate(request)[0])
