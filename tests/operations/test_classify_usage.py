"""Calls that classify or embed are limited, counted, logged and traced as those that generate."""

import json
import secrets

import grpc
import pytest
from support.api import fails_with, pb, random_tokens
from support.collector import Collector, attributes
from support.heads import heads_on, read
from support.server import TIMEOUT_SECONDS, scratch_folder, serve, wait_until
from support.tenants import entry, headers_of, key_of, write_tenants
from support.web import ANY_PORT, Metrics, http_client

Code = grpc.StatusCode
ADAPTERS = {"Classify": "judge", "Embed": "search"}
ROUTES = {"/classify": "judge", "/v1/embeddings": "search"}


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(collector):
    case, folder = heads_on("llama"), scratch_folder()
    case.add_classifier("judge", 2)
    case.add_classifier("wide", 4000, "TOKEN_CLS")
    case.add_embedder("search")
    tenants = {f"t{index}": entry(f"t{index}", adapters=["*"]) for index in range(4)}
    tenants["limited"] = entry(
        "limited", adapters=["*"], tokens_per_minute=10, max_queued_prompts=1
    )
    (folder / "admin").write_text(key_of("admin"))
    with serve(
        case.model,
        {"OTEL_BSP_SCHEDULE_DELAY": "20ms"},
        adapter_dir=case.adapter_dir,
        tenants_file=write_tenants(folder / "tenants", tenants),
        admin_keys_file=folder / "admin",
        otlp_endpoint=collector.http_url,
        request_memory_bytes="32MiB",
        http_address=ANY_PORT,
        log_format="json",
        max_step_tokens=64,
        threads=1,
    ) as server:
        yield server


def call(server, tenant, method, *inputs, adapter=None, headers=None):
    """Calls an RPC or a route, and returns how many tokens came from the prefix cache."""
    headers = headers_of(tenant) | (headers or {})
    adapter = adapter or (ADAPTERS | ROUTES)[method]
    if method in ROUTES:
        with http_client(server.process, headers=headers) as http:
            answer = http.post(method, json={"model": adapter, "input": inputs}).raise_for_status()
        return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    request = getattr(pb, f"{method}Request")(prompts=[read(tokens, adapter) for tokens in inputs])
    answer = getattr(server.stub, method)(request, TIMEOUT_SECONDS, list(headers.items()))
    return sum(output.usage.cached_tokens for output in answer.outputs)


def scrape(server):
    with http_client(server.process, headers=headers_of("admin")) as http:
        return Metrics(http)


@pytest.mark.parametrize(("index", "method"), list(enumerate(ADAPTERS | ROUTES)))
def test_prompts_count_and_no_output_does(server, collector, index, method):
    tenant, adapter, tokens = f"t{index}", (ADAPTERS | ROUTES)[method], random_tokens(100)
    trace_id = secrets.token_hex(16)
    headers = {"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01", "x-request-id": trace_id}
    before = scrape(server)
    # Another tenant has sent the same tokens to this adapter, or will.
    assert call(server, tenant, method, tokens) == 0
    assert call(server, tenant, method, tokens, [1, 2], headers=headers) == 96

    after = scrape(server)
    for name, labels, more in [
        ("requests_total", {"code": "OK"}, 2),
        ("prompt_tokens_total", {}, 202),
        ("cached_prompt_tokens_total", {}, 96),
        ("output_tokens_total", {}, 0),
        ("time_to_first_token_seconds_count", {}, 0),
        ("adapter_requests_total", {"adapter": adapter}, 3),
        ("usage_prompts_total", {"tenant": tenant, "adapter": adapter}, 3),
        ("tenant_prompt_tokens_total", {"tenant": tenant}, 202),
        ("tenant_cached_tokens_total", {"tenant": tenant}, 96),
        ("tenant_output_tokens_total", {"tenant": tenant}, 0),
    ]:
        assert after(f"loraplex_{name}", **labels) - before(f"loraplex_{name}", **labels) == more

    line = json.loads(server.process.wait_for_log(f'.*"request_id":"{trace_id}".*\n')[0])
    expected = {"method": method, "adapter": adapter, "prompt_tokens": 102, "output_tokens": 0}
    assert expected.items() <= line.items()
    spans = {span.name: span for span in collector.trace(trace_id, 4)}
    assert set(spans) == {method, "queue", "adapter_load", "prefill"}
    assert attributes(spans["prefill"])["gen_ai.usage.input_tokens"] == 102


def test_a_tenants_limits_hold(server):
    with fails_with(Code.UNAUTHENTICATED):
        call(server, "stranger", "Embed", [1])
    with fails_with(Code.RESOURCE_EXHAUSTED):
        call(server, "limited", "Classify", [1], [2])
    with fails_with(Code.RESOURCE_EXHAUSTED):
        for _ in range(5):
            call(server, "limited", "Embed", [1] * 8)
    metrics = scrape(server)
    for reason in ["max_queued_prompts", "tokens_per_minute"]:
        assert metrics("loraplex_tenant_refusals_total", tenant="limited", reason=reason) == 1


def test_an_answer_too_large_for_the_memory_is_refused_before_it_runs(server):
    call(server, "admin", "Classify", [1, 2], adapter="wide")
    steps = scrape(server)("loraplex_steps_total")
    with fails_with(Code.RESOURCE_EXHAUSTED, "--request_memory_bytes"):
        call(server, "admin", "Classify", random_tokens(250), adapter="wide")
    assert scrape(server)("loraplex_steps_total") == steps
    wait_until(lambda: scrape(server)("loraplex_request_memory_bytes") == 0)
