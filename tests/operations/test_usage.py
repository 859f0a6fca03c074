"""Usage by tenant and adapter, in the metrics and in the log."""

import json
import re
from collections import Counter

import grpc
import pytest
from support.api import fails_with, pb, prompt, random_tokens
from support.checkpoints import save_adapter, save_byte_tokenizer, save_checkpoint
from support.endless import LONG_CONTEXT, endless_prompt
from support.server import TIMEOUT_SECONDS, scratch_folder, serve, wait_until
from support.tenants import entry, key_of, metadata_of, write_tenants
from support.uploads import push
from support.web import ANY_PORT, Metrics, connect, http_client, raw_post

KINDS = ["prompt_tokens", "cached_tokens", "output_tokens"]
ODD = 'o"d\\d é'
# Each test has a tenant of its own.
TENANTS = ["mixed", "choices", "leaver", "hasty", "wide", "narrow", "limited", "seen"]
TENANTS += ["gone", "stopper"]
ADMIN, API = "admin", "api"
SERIES = 64


def metadata(tenant, request_id="any"):
    return [*metadata_of(tenant), ("x-request-id", request_id)]


def size_of(folder):
    """An upload keeps these files, and not the README."""
    return sum(path.stat().st_size for path in folder.glob("adapter_*"))


@pytest.fixture(scope="module")
def files():
    model = save_checkpoint(scratch_folder(), max_position_embeddings=LONG_CONTEXT)
    save_byte_tokenizer(model)
    adapters = scratch_folder()
    save_adapter(model, adapters / "a")
    for name in ["b", ODD, *(f"copy{index}" for index in range(SERIES + 6))]:
        (adapters / name).symlink_to("a")
    return model, adapters


@pytest.fixture(scope="module")
def server(files):
    (model, adapters), folder = files, scratch_folder()
    tenants = {name: entry(name, adapters=["*"]) for name in TENANTS}
    tenants[ODD] = entry("odd", adapters=["*"])
    tenants["limited"] |= {"tokens_per_minute": 10, "max_queued_prompts": 1}
    tenants["pusher"] = entry("pusher", upload=["pushed*"], upload_bytes=size_of(adapters / "a"))
    for name in [ADMIN, API]:
        (folder / name).write_text(key_of(name))
    with serve(
        model,
        adapter_dir=adapters,
        tenants_file=write_tenants(folder / "tenants", tenants),
        admin_keys_file=folder / ADMIN,
        api_keys_file=folder / API,
        http_address=ANY_PORT,
        log_format="json",
        max_step_tokens=64,
        threads=1,
    ) as server:
        yield server


def generate(server, tenant, *prompts, request_id="any"):
    request = pb.GenerateRequest(prompts=prompts)
    return server.stub.Generate(request, TIMEOUT_SECONDS, metadata(tenant, request_id)).outputs


def scrape(server, tenant=ADMIN):
    with http_client(server.process, headers=dict(metadata(tenant)) if tenant else {}) as client:
        return Metrics(client)


def totals(metrics, tenant):
    return [metrics(f"loraplex_tenant_{kind}_total", tenant=tenant) for kind in KINDS]


def by_adapter(metrics, tenant):
    return {
        labels["adapter"]: [metrics(f"loraplex_usage_{kind}_total", **labels) for kind in KINDS]
        for labels in metrics.labels("loraplex_usage_prompts_total")
        if labels["tenant"] == tenant
    }


def log_line(server, request_id):
    return json.loads(server.process.wait_for_log(f'.*"request_id":"{request_id}".*\n')[0])


def counts(row):
    return [row[kind] for kind in KINDS]


def mix_of(tokens, *ids):
    mixed = prompt(tokens, max_tokens=4)
    mixed.adapters.extend(pb.WeightedAdapter(adapter_id=id, weight=0.5) for id in ids)
    return mixed


def test_each_prompt_of_a_mixed_call_counts_once_as_its_answer_says(server):
    known = random_tokens(70)
    generate(server, "mixed", prompt(known, "a", max_tokens=1), request_id="single")
    line = log_line(server, "single")
    assert (line["tenant"], line["adapter"], counts(line)) == ("mixed", "a", [70, 0, 1])
    assert "usage" not in line

    prompts = [prompt([1] * 3), prompt(known, "a"), mix_of([2] * 5, "b", "a"), prompt([3], "a")]
    outputs = generate(server, "mixed", *prompts, request_id="mixed")
    expected = {"/base": [3, 0, 6], "a": [71, 64, 12], "a//b": [5, 0, 4]}
    fields = ["prompt_tokens", "cached_tokens", "completion_tokens"]
    answered = [sum(getattr(output.usage, field) for output in outputs) for field in fields]
    line = log_line(server, "mixed")
    assert {row["adapter"]: counts(row) for row in line["usage"]} == expected
    assert counts(line) == answered == [79, 64, 22]

    metrics = scrape(server)
    assert by_adapter(metrics, "mixed") == expected | {"a": [141, 64, 13]}
    assert totals(metrics, "mixed") == [149, 64, 23]
    assert metrics("loraplex_tenant_prompts_total", tenant="mixed") == 5


def test_each_choice_is_a_prompt_and_scoring_has_no_output(server):
    body = {"model": "a", "prompt": "abcd", "ignore_eos": True}
    with http_client(server.process, headers=dict(metadata("choices"))) as client:
        client.post("/v1/completions", json=body | {"n": 3, "max_tokens": 2}).raise_for_status()
        assert totals(Metrics(client), "choices") == [12, 0, 6]
        scoring = {"max_tokens": 0, "echo": True, "logprobs": 1}
        client.post("/v1/completions", json=body | scoring).raise_for_status()
        assert totals(Metrics(client), "choices") == [16, 0, 6]


def test_a_cancelled_stream_counts_what_was_generated(server):
    request = pb.GenerateRequest(prompts=[endless_prompt("a"), prompt([1, 2], "b")])
    stream = server.stub.GenerateStream(request, TIMEOUT_SECONDS, metadata("leaver", "left"))
    received = Counter()
    while received[0] < 20 or received[1] < 6:
        for output in next(stream).outputs:
            received[output.index] += len(output.token_ids)
    stream.cancel()
    line = log_line(server, "left")
    usage = {row["adapter"]: counts(row) for row in line["usage"]}
    assert line["code"] == "CANCELLED" and "reason" not in line
    assert usage["b"] == [2, 0, 6] and usage["a"][0] == 9 and usage["a"][2] >= received[0]
    assert by_adapter(scrape(server), "leaver") == usage


def test_an_http_client_that_leaves_before_its_answer_is_billed(server):
    body = {"model": "b", "prompt": [1, 2, 3], "max_tokens": LONG_CONTEXT - 3, "ignore_eos": True}
    with connect(server.process) as client:
        client.sendall(raw_post(body, key_of("gone")))
        wait_until(lambda: totals(scrape(server), "gone")[2] > 0)
    line = json.loads(server.process.wait_for_log('.*"tenant":"gone".*\n')[0])
    assert (line["code"], line["prompt_tokens"]) == ("CANCELLED", 3)
    assert by_adapter(scrape(server), "gone") == {"b": counts(line)}


def test_tokens_after_a_stop_string_do_not_count(server):
    whole = generate(server, ADMIN, prompt("abcd", max_tokens=40))[0]
    stop = next(letter for letter in whole.text if letter.isascii())
    stopped = generate(server, "stopper", prompt("abcd", max_tokens=40, stop=[stop]))[0]
    assert totals(scrape(server), "stopper")[2] == stopped.usage.completion_tokens < 40


def test_a_call_that_is_cancelled_in_prefill_counts_the_tokens_that_were_computed(server):
    def computed():
        return scrape(server)("loraplex_computed_tokens_total")

    wait_until(lambda: scrape(server)("vllm:num_requests_running") == 0)
    before = computed()
    request = pb.GenerateRequest(prompts=[prompt(random_tokens(LONG_CONTEXT - 10))])
    call = server.stub.Generate.future(request, TIMEOUT_SECONDS, metadata("hasty", "hasty"))
    wait_until(lambda: computed() > before + 128)
    call.cancel()
    line = log_line(server, "hasty")
    wait_until(lambda: scrape(server)("vllm:num_requests_running") == 0)
    # A step may have been planned while the call was being cancelled.
    assert 0 <= computed() - before - line["prompt_tokens"] <= 64
    assert totals(scrape(server), "hasty") == counts(line) == [line["prompt_tokens"], 0, 0]


def test_adapters_beyond_a_tenants_bound_lose_nothing_and_cost_others_nothing(server):
    prompts = [prompt([1, 2], f"copy{index}", max_tokens=1) for index in range(SERIES + 6)]
    generate(server, "wide", *prompts, request_id="wide")
    generate(server, "narrow", prompts[-1])
    metrics = scrape(server)
    wide = by_adapter(metrics, "wide")
    assert len(wide) == SERIES + 1 and wide["/other"] == [12, 0, 6]
    assert totals(metrics, "wide") == [140, 0, 70]
    assert by_adapter(metrics, "narrow") == {"copy69": [2, 0, 1]}
    assert len(log_line(server, "wide")["usage"]) == 70


def test_refusals_count_by_tenant_and_reason(server):
    with fails_with(grpc.StatusCode.NOT_FOUND):
        generate(server, "limited", prompt([1], "missing"))
    with fails_with(grpc.StatusCode.RESOURCE_EXHAUSTED):
        generate(server, "limited", prompt([1]), prompt([1]))
    with fails_with(grpc.StatusCode.RESOURCE_EXHAUSTED):
        for _ in range(5):
            generate(server, "limited", prompt([1] * 8))
    with fails_with(grpc.StatusCode.UNAUTHENTICATED):
        generate(server, "stranger", prompt([1]), request_id="stranger")
    metrics, name = scrape(server), "loraplex_tenant_refusals_total"
    for reason in ["not_found", "max_queued_prompts", "tokens_per_minute"]:
        assert metrics(name, tenant="limited", reason=reason) == 1
    assert metrics(name, tenant="/unknown", reason="unauthenticated") == 1
    line = log_line(server, "stranger")
    assert line["reason"] == "unauthenticated" and "tenant" not in line


def test_only_an_acknowledged_upload_counts(server, files):
    folder = files[1] / "a"
    push(server, "pushed", folder, key_of("pusher"))
    with fails_with(grpc.StatusCode.RESOURCE_EXHAUSTED):
        push(server, "pushed-again", folder, key_of("pusher"))
    metrics = scrape(server, "pusher")
    assert metrics("loraplex_tenant_uploads_total") == 1
    assert metrics("loraplex_tenant_uploaded_bytes_total") == size_of(folder)
    assert metrics("loraplex_tenant_refusals_total", reason="upload_bytes") == 1
    line = json.loads(server.process.wait_for_log('.*"uploaded_bytes".*\n')[0])
    assert (line["adapter"], line["uploaded_bytes"]) == ("pushed", size_of(folder))


def test_preempted_prompts_count_each_token_once(files):
    flags = {"kv_cache_bytes": "256KiB", "max_step_tokens": 64, "http_address": ANY_PORT}
    with serve(files[0], threads=1, speculate="off", **flags) as server:
        tokens = server.info().max_context_tokens // 3
        prompts = [prompt(random_tokens(tokens, seed), max_tokens=tokens) for seed in range(4)]
        server.generate(*prompts)
        metrics = scrape(server, None)
    assert metrics("loraplex_preemptions_total") > 0
    assert totals(metrics, "anonymous") == [4 * tokens, 0, 4 * tokens]


def test_a_scrape_shows_only_what_its_key_may_see(server):
    for tenant in ["seen", "odd", API]:
        generate(server, tenant, prompt([1], ODD))

    def tenants(key):
        return {sample.labels.get("tenant") for sample in scrape(server, key).samples}

    assert tenants("seen") == {"seen"}
    assert set(by_adapter(scrape(server, "odd"), ODD)) == {ODD}
    assert tenants(None) == tenants("stranger") == set()
    (own,) = tenants(API) - {None}
    assert own.startswith("key-") and tenants(ADMIN) >= {None, own, "seen", ODD}


def test_the_json_log_has_names_exactly_as_the_metrics_do(server):
    generate(server, "odd", prompt([1], ODD), request_id="odd")
    line = log_line(server, "odd")
    assert (line["tenant"], line["adapter"]) == (ODD, ODD) and "usage" not in line


def test_a_line_of_the_text_log_splits_at_spaces_whatever_the_ids(files):
    with serve(files[0], adapter_dir=files[1], threads=1) as server:
        server.generate(prompt([1], ODD), prompt([1, 2]))
        line = server.process.wait_for_log(r"request (request_id=.*)\n")[1]
    fields = dict(re.fullmatch(r"(\w+)=(\S+)", word).groups() for word in line.split(" "))
    usage = {row["adapter"]: counts(row) for row in json.loads(fields["usage"])}
    assert fields["adapter"] == r"o\"d\\d\x20\xc3\xa9"
    assert fields["tenant"] == "anonymous" and usage == {ODD: [1, 0, 6], "/base": [2, 0, 6]}
