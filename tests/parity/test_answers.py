"""Where an answer starts and ends: a folder's tokenizer, template, end tokens and defaults."""

import json
import re
import shutil

import grpc
import pytest
from support.api import fails_with, pb, prompt, random_tokens
from support.checkpoints import edit_json, save_byte_tokenizer, save_checkpoint
from support.parity import Case
from support.server import refusal, scratch_folder, serve
from support.web import ANY_PORT, http_client
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, GenerationConfig

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}\n"
FLAG_TEMPLATE = "{% for m in messages %}b{{ m.content }}{{ eos_token }}{% endfor %}"
MESSAGES = [{"role": "user", "content": "hi"}]
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
PIECES += ["▁", "a", "b", "h", "i", "▁a", "▁h", "▁hi", "<|im_end|>"]
SPACE_A, IM_END = PIECES.index("▁a"), PIECES.index("<|im_end|>")
TEXTS = ["<s>a", "a</s> a<|im_end|>hi", " hi  a", ""]
ORIGIN = "https://app.example:8443"
INVALID = grpc.StatusCode.INVALID_ARGUMENT


def save_llama2_tokenizer(folder, **config):
    """The files as Llama 2 was published with them."""
    merges = [("▁", "a"), ("▁", "h"), ("▁h", "i")]
    vocabulary = {piece: i for i, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    joins = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*joins, decoders.Strip(" ", left=1)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"} | config
    config["chat_template"] = TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


@pytest.fixture(scope="module")
def case():
    case = Case(save_checkpoint(scratch_folder(), eos_token_id=2))
    save_llama2_tokenizer(case.model)
    GenerationConfig(do_sample=True, top_k=1, eos_token_id=2).save_pretrained(case.model)
    case.add("plain")
    # What TRL's SFTTrainer does for eos_token="<|im_end|>", and saves.
    tokenizer = AutoTokenizer.from_pretrained(case.model)
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(adapter(case, "trl"))
    return case


def adapter(case, name, **generation):
    folder = shutil.copytree(case.adapter_dir / "plain", case.adapter_dir / name)
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


@pytest.fixture(scope="module")
def flags(case):
    keys = scratch_folder() / "keys"
    keys.write_text("sk-one\nsk-two\n")
    flags = {"adapter_dir": case.adapter_dir, "http_address": ANY_PORT, "threads": 1}
    return flags | {"admin_keys_file": keys}


@pytest.fixture(scope="module")
def server(case, flags):
    with serve(case.model, allowed_origins=f"http://other,{ORIGIN}", **flags) as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    with http_client(server.process) as client:
        yield client


@pytest.fixture(scope="module")
def other(case, flags, server):
    """A server with each of these choices made the other way, and a small KV cache."""
    template = scratch_folder() / "flag.jinja"
    template.write_text(FLAG_TEMPLATE)
    flags = flags | {"generation_config": "none", "share_prefix_cache": True}
    info = server.info()
    four_blocks = 4 * info.kv_cache_bytes // info.stats.kv_blocks_total
    with serve(case.model, chat_template=template, kv_cache_bytes=four_blocks, **flags) as other:
        yield other


@pytest.fixture(scope="module")
def other_http(other):
    with http_client(other.process) as client:
        yield client


def post(http, key="none", **body):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    body = {"return_token_ids": True} | ({} if "messages" in body else {"prompt": "hi"}) | body
    return http.post(path, json=body, headers={"authorization": f"Bearer {key}"})


def choice(http, **body):
    response = post(http, **body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def distinct_answers(http, **body):
    answer = post(http, n=4, seed=0, ignore_eos=True, **body).json()
    return len({tuple(choice["token_ids"]) for choice in answer["choices"]})


def tokenize(server, text, name=""):
    return server.stub.Tokenize(pb.TokenizeRequest(text=text, adapter_id=name)).token_ids


def cached_tokens(http, key, **body):
    usage = post(http, key, prompt=random_tokens(100), max_tokens=1, **body).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_keys_share_no_prefix_unless_the_operator_says_so(case, flags, http, other_http):
    with serve(case.model, api_keys_file=flags["admin_keys_file"], **flags) as keyed:
        with http_client(keyed.process) as client:
            keys = ["sk-one", "sk-two", "sk-one"]
            assert [cached_tokens(client, key) for key in keys] == [0, 0, 96]
            assert cached_tokens(client, "sk-one", cache_salt="salt") == 0
        request = pb.GenerateRequest(prompts=[prompt(random_tokens(100))])
        answer = keyed.stub.Generate(request, metadata=[("authorization", "Bearer sk-two")])
        assert answer.outputs[0].usage.cached_tokens == 96
    # Where no key is needed, what clients send in place of one does not set them apart.
    assert [cached_tokens(http, key) for key in ["unused", "empty", "sk-one"]] == [0, 96, 0]
    assert [cached_tokens(other_http, key) for key in ["sk-one", "sk-two"]] == [0, 96]


def test_an_answer_ends_at_the_end_tokens_of_the_model_and_the_adapter(case, server, http):
    adapter(case, "listed", eos_token_id=[IM_END])
    for name in ["trl", "listed"]:
        for token in [IM_END, 2]:
            answer = choice(http, model=name, logit_bias={token: 100})
            assert (answer["token_ids"], answer["finish_reason"]) == ([token], "stop")
        ignored = choice(http, model=name, logit_bias={IM_END: 100}, ignore_eos=True)
        assert ignored["finish_reason"] == "length"
    assert choice(http, model="plain", logit_bias={IM_END: 100})["finish_reason"] == "length"
    mix = prompt("hi", ignore_eos=False, logit_bias={IM_END: 100})
    mix.adapters.extend(pb.WeightedAdapter(adapter_id=name) for name in ["plain", "trl"])
    assert server.generate(mix)[0].token_ids == [IM_END]


def test_a_stop_string_may_be_a_special_token(http):
    answer = choice(http, stop="<|im_end|>", logit_bias={IM_END: 100})
    assert (answer["token_ids"], answer["text"], answer["finish_reason"]) == ([IM_END], "", "stop")
    assert choice(http, stop="end", logit_bias={IM_END: 100})["finish_reason"] == "length"


def test_ids_are_those_of_auto_tokenizer_or_of_the_adapters_own_file(case, server):
    old = save_llama2_tokenizer(adapter(case, "old"))
    assert old.encode("<s>a").tokens == ["<s>", "<s>", "▁a"]
    assert tokenize(server, "<s>a") == [1, 1, PIECES.index("a")]
    base = AutoTokenizer.from_pretrained(case.model)
    trained = AutoTokenizer.from_pretrained(case.adapter_dir / "trl")
    for text in TEXTS:
        assert tokenize(server, text) == base.encode(text)
        assert tokenize(server, text, "trl") == trained.encode(text)
        assert tokenize(server, text, "old") == old.encode(text).ids


def test_an_adapter_brings_its_merges_and_what_goes_around_a_text(case, server):
    folder = adapter(case, "respelled")
    save_llama2_tokenizer(folder)
    with edit_json(folder / "tokenizer.json") as document:
        document["post_processor"] = None
        del document["model"]["merges"][0]
    own = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert own.encode("a hi").tokens == ["▁", "a", "▁hi"]
    assert tokenize(server, "a hi", "respelled") == own.encode("a hi").ids


@pytest.mark.parametrize("kind", ["legacy", "no_prefix", "mistral", "gpt2"])
def test_the_tokenizer_class_counts_where_auto_tokenizer_heeds_it(case, kind):
    model = shutil.copytree(case.model, scratch_folder() / "model")
    settings = {"legacy": {"legacy": True}, "no_prefix": {"add_prefix_space": False}}
    save_llama2_tokenizer(model, **settings.get(kind, {}))
    if kind == "mistral":
        with edit_json(model / "config.json") as config:
            config.update(model_type="mistral", architectures=["MistralForCausalLM"])
            config["sliding_window"] = None
    if kind == "gpt2":
        tokenizer = save_byte_tokenizer(model)
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        tokenizer.save(str(model / "tokenizer.json"))
        with edit_json(model / "tokenizer_config.json") as config:
            config["tokenizer_class"] = "GPT2Tokenizer"
    expected = AutoTokenizer.from_pretrained(model)
    with serve(model, threads=1) as server:
        for text in TEXTS:
            ids = expected.encode(text)
            assert tokenize(server, text) == ids
            decoded = server.stub.Detokenize(pb.DetokenizeRequest(token_ids=ids))
            assert decoded.text == expected.decode(ids)
        assert expected.eos_token_id in server.info().eos_token_ids


def test_a_chats_answer_is_decoded_alone_and_a_continuation_is_not(case, server, http):
    options = {"logit_bias": {SPACE_A: 100}, "max_tokens": 2}
    alone = AutoTokenizer.from_pretrained(case.model).decode([SPACE_A] * 2)
    assert choice(http, messages=MESSAGES, **options)["message"]["content"] == alone == "a a"
    assert server.generate(pb.Prompt(messages=MESSAGES, sampling=options))[0].text == alone
    continued = choice(http, messages=MESSAGES, continue_final_message=True, **options)
    assert continued["message"]["content"] == choice(http, **options)["text"] == " a a"


def test_generation_config_fills_what_a_request_leaves_out(case, server, http, other_http):
    adapter(case, "wide", top_k=0, max_new_tokens=9)
    adapter(case, "greedy", do_sample=False, top_k=50, repetition_penalty=1.7)
    assert distinct_answers(http) == distinct_answers(http, model="trl") == 1
    assert distinct_answers(http, top_k=0) == distinct_answers(http, model="wide") == 4
    assert distinct_answers(http, model="wide", top_k=1) == 1
    assert distinct_answers(other_http) == distinct_answers(other_http, model="greedy") == 4

    def tokens(**body):
        return choice(http, ignore_eos=True, **body)["token_ids"]

    assert [len(tokens(model="wide", max_tokens=given)) for given in [None, 12]] == [9, 12]
    assert tokens(model="greedy") == tokens(model="plain", temperature=0, repetition_penalty=1.7)
    for top_k, count in [(0, 1), (-1, 4)]:
        prompts = [prompt("hi", temperature=1, top_k=top_k, seed=seed) for seed in range(4)]
        assert len({tuple(output.token_ids) for output in server.generate(*prompts)}) == count

    mix = prompt("hi", temperature=1)
    mix.adapters.extend(pb.WeightedAdapter(adapter_id=name) for name in ["wide", "greedy"])
    with fails_with(INVALID, "sampling.top_k", "generation_config.json"):
        server.generate(mix)
    mix.sampling.top_k = 5
    assert len(server.generate(mix)[0].token_ids) == 6


def test_a_bad_default_is_refused_by_name_unless_it_is_not_used(case, server, other):
    adapter(case, "bad", top_p=7)
    with fails_with(INVALID, "generation_config.json: top_p"):
        server.generate(prompt("hi", "bad"))
    assert other.generate(prompt("hi", "bad"))[0].token_ids
    assert "--generation_config" in refusal(case.model, generation_config="other")


def test_end_tokens_and_defaults_belong_to_the_version(case, http):
    def load():
        body = {"lora_name": "versioned", "lora_path": folder.name, "load_inplace": True}
        headers = {"authorization": "Bearer sk-one"}
        http.post("/v1/load_lora_adapter", json=body, headers=headers).raise_for_status()

    def answer():
        answer = choice(http, model="versioned", logit_bias={IM_END: 100})
        return len(answer["token_ids"]), answer["adapter_digest"]

    folder = adapter(case, "files", max_new_tokens=3)
    load()
    first = answer()
    (folder / "generation_config.json").write_text('{"max_new_tokens": 5}')
    assert answer() == first
    load()
    second = answer()
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    load()
    lengths, digests = zip(first, second, answer(), strict=True)
    assert lengths == (3, 5, 1) and len(set(digests)) == 3


def test_the_flags_template_wins_over_a_mere_copy(case, http, other_http):
    (adapter(case, "own") / "chat_template.jinja").write_text("a" + TEMPLATE)
    assert (case.adapter_dir / "trl" / "chat_template.jinja").exists()

    def check(http, name, folder, template):
        answer = choice(http, model=name, messages=MESSAGES, max_tokens=1)
        assert answer["prompt_token_ids"] == AutoTokenizer.from_pretrained(
            folder
        ).apply_chat_template(MESSAGES, chat_template=template, return_dict=False)
        return answer["adapter_digest"]

    trl = case.adapter_dir / "trl"
    assert check(other_http, "trl", trl, FLAG_TEMPLATE) == check(http, "trl", trl, TEMPLATE)
    check(other_http, "own", case.model, "a" + TEMPLATE)


def test_text_offset_counts_from_the_prompts_start(http):
    options = {"logprobs": 0, "logit_bias": {SPACE_A: 100}, "max_tokens": 2}
    assert choice(http, prompt="hi hi", **options)["logprobs"]["text_offset"] == [5, 7]
    ids = [PIECES.index("▁hi")] * 2
    assert choice(http, prompt=ids, **options)["logprobs"]["text_offset"] == [5, 7]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [3] * 256},
        {"prompt": [3] * 257, "max_tokens": 0},
        {"prompt": "a" * 100_000},
        {"max_tokens": 256},
        {"messages": MESSAGES * 200},
    ],
)
def test_an_overflow_has_the_words_that_clients_look_for(http, body):
    error = post(http, **body).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "prompt is too long" in error["message"]
    assert "this model's maximum context length is 256 tokens" in error["message"]
    assert "--kv_cache_bytes" not in error["message"]


def test_a_full_context_can_be_scored(case, server, http, other, other_http):
    for client, context in [(http, 256), (other_http, other.info().max_context_tokens)]:
        ids = random_tokens(context)
        answer = choice(client, prompt=ids, max_tokens=0, echo=True, logprobs=0)
        scores = answer["logprobs"]["token_logprobs"][1:]
        assert scores == pytest.approx(case.oracle.scores(ids, "").tolist(), abs=1e-3)
    assert len(choice(http, prompt=[3] * 250, ignore_eos=True)["token_ids"]) == 6


def test_an_empty_prompt_is_its_beginning_of_sequence_token(server, http):
    answer = choice(http, prompt="", echo=True)
    assert answer["prompt_token_ids"] == [1] and "<s>" not in answer["text"]
    assert "empty" in post(http, prompt="", add_special_tokens=False).json()["error"]["message"]
    request = pb.Prompt(add_special_tokens=True, sampling={"max_tokens": 1})
    assert server.generate(request)[0].usage.prompt_tokens == 1


def test_a_seed_has_64_bits(http):
    for seed in [2**64 - 1, -(2**63), 1e10]:
        assert post(http, seed=seed).status_code == 200
    for seed in [2**64, 0.5, "1"]:
        assert post(http, seed=seed).json()["error"]["message"] == "seed: must be a 64-bit integer"


def test_continuous_usage_needs_include_usage(http):
    response = post(http, stream=True, stream_options={"continuous_usage_stats": True})
    assert response.text.endswith("data: [DONE]\n\n") and '"usage"' not in response.text


def test_only_allowed_origins_may_use_the_api_from_a_page(case, http, other_http):
    def preflight(http, origin, path="/v1/chat/completions"):
        asked = {"method": "POST", "headers": "authorization,content-type,x-stainless-os"}
        headers = {f"access-control-request-{name}": value for name, value in asked.items()}
        return http.options(path, headers=headers | {"origin": origin})

    allowed = preflight(http, ORIGIN).raise_for_status().headers
    assert allowed["access-control-allow-origin"] == ORIGIN and allowed["vary"] == "Origin"
    assert "POST" in allowed["access-control-allow-methods"]
    assert "x-stainless-os" in allowed["access-control-allow-headers"]
    for body in [{"prompt": "hi"}, {"prompt": "hi", "stream": True}, {}]:
        response = http.post("/v1/completions", json=body, headers={"origin": ORIGIN})
        assert response.headers["access-control-allow-origin"] == ORIGIN
    for refused in [
        preflight(http, ORIGIN + "0"),
        preflight(other_http, ORIGIN),
        preflight(http, ORIGIN, "/v1/load_lora_adapter"),
    ]:
        assert refused.status_code == 405 and "access-control-allow-origin" not in refused.headers
    assert "--allowed_origins" in refusal(case.model, allowed_origins="https://app.example/")


def test_the_server_says_what_it_chose(case, server, http, other, other_http):
    (line,) = [line for line in server.process.log.splitlines() if "KV cache" in line]
    for phrase in [str(case.model), "revision local", "device cpu", "dtype float32", "weights 0."]:
        assert phrase in line
    assert line.endswith("context 256 tokens")
    context = other.info().max_context_tokens
    assert f"context {context} tokens of the model's 256 (--kv_cache_bytes" in other.process.log
    assert "--kv_cache_bytes" in post(other_http, prompt=[3] * context).json()["error"]["message"]
    assert re.fullmatch(r"\d+\.\d+\.\d+", http.get("/version").json()["version"])
