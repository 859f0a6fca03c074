"""One budget for open requests and undelivered answers, on both fronts."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import httpx
import pytest
from support.api import fails_with, pb, prompt, random_tokens, services
from support.checkpoints import save_byte_tokenizer, save_checkpoint
from support.server import TIMEOUT_SECONDS, refusal, scratch_folder, serve, wait_until
from support.web import ANY_PORT, Metrics, http_client, http_port, raw_post

Code = grpc.StatusCode
KEY = "sk-test"
METADATA = [("authorization", f"Bearer {KEY}")]
MIB = 1 << 20
# Two bytes each.
EMPTY_PROMPTS = b"\x0a\x00" * (8 * MIB - 8)
SMALL = {"prompt": "hi", "max_tokens": 2}
# While its buffers are full, gRPC turns new connections away.
REFUSALS = {Code.RESOURCE_EXHAUSTED, Code.UNAUTHENTICATED, Code.UNAVAILABLE}


@pytest.fixture(scope="module")
def model():
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes |= {"intermediate_size": 16, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    folder = save_checkpoint(scratch_folder(), **sizes)
    save_byte_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    return folder


@pytest.fixture(scope="module")
def flags():
    keys = scratch_folder() / "keys"
    keys.write_text(KEY)
    return {
        "api_keys_file": keys,
        "http_address": ANY_PORT,
        "threads": 1,
        "kv_cache_bytes": "32MiB",
    }


@pytest.fixture(scope="module")
def server(model, flags):
    with serve(model, request_memory_bytes="32MiB", unread_timeout="2s", **flags) as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    with client_of(server) as client:
        yield client


def client_of(server):
    return http_client(server.process, headers=dict(METADATA))


def charged(http):
    return Metrics(http)("loraplex_request_memory_bytes")


def call(channel, method, wire, metadata=METADATA):
    """Sends bytes, which the test then need not hold as a message."""
    send = channel.unary_unary(f"/loraplex.v1.{method}")
    return send.future(wire, metadata=metadata, timeout=TIMEOUT_SECONDS)


def unread_stream(stack, server, prompts):
    """Its client takes a few kilobytes, and no more."""
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    options += [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    stub = services.InferenceStub(
        stack.enter_context(grpc.insecure_channel(server.address, options))
    )
    return stub.GenerateStream(
        pb.GenerateRequest(prompts=prompts), metadata=METADATA, timeout=TIMEOUT_SECONDS
    )


def unread_post(stack, server, body):
    connection = stack.enter_context(socket.socket())
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", http_port(server.process)))
    connection.sendall(raw_post(body, KEY))
    return connection


def await_small_call(server):
    """gRPC takes a moment to see that its buffers have room again."""
    wire = pb.GenerateRequest(prompts=[prompt("hi")]).SerializeToString()
    wait_until(lambda: call(server.channel, "Inference/Generate", wire).code() == Code.OK)


def scored(tokens):
    return prompt(random_tokens(tokens), max_tokens=1, prompt_logprobs=True, prompt_top_logprobs=20)


def test_an_answer_that_cannot_fit_is_refused_before_it_runs(server, http):
    steps = Metrics(http)("loraplex_steps_total")
    body = {"prompt": random_tokens(1000), "n": 512, "echo": True, "logprobs": 20}
    response = http.post("/v1/completions", json=body)
    assert response.status_code == 429 and "--request_memory_bytes" in response.text
    with fails_with(Code.RESOURCE_EXHAUSTED, "--request_memory_bytes"):
        server.stub.Generate(pb.GenerateRequest(prompts=[scored(1000)] * 512), metadata=METADATA)
    assert Metrics(http)("loraplex_steps_total") == steps
    wait_until(lambda: charged(http) == 0)


def test_an_answer_may_outgrow_the_budget_only_if_it_is_read(http):
    # It is only just too large, so that even a reader far behind makes enough room.
    body = {"prompt": "hi", "n": 14, "max_tokens": 1000, "logprobs": 20, "ignore_eos": True}
    assert http.post("/v1/completions", json=body).status_code == 429
    # A call's charge may outlast its answer by a moment.
    wait_until(lambda: charged(http) == 0)
    text = http.post("/v1/completions", json=body | {"stream": True}).text
    assert text.count('"finish_reason":"length"') == 14, text[-500:]
    wait_until(lambda: charged(http) == 0)


def test_nothing_is_parsed_without_a_key_or_room_for_it(server, http):
    before = server.peak_bytes()
    for method in ["Inference/Generate", "Inference/GetModelInfo", "Adapters/ListAdapters"]:
        for wire in [EMPTY_PROMPTS, b"\xff"]:
            assert call(server.channel, method, wire, metadata=[]).code() == Code.UNAUTHENTICATED
        assert call(server.channel, method, b"\xff").code() == Code.INVALID_ARGUMENT
        assert call(server.channel, method, EMPTY_PROMPTS[:MIB]).code() == Code.RESOURCE_EXHAUSTED
    nested = b'{"metadata": [' + b"[]," * MIB + b"[]]}"
    assert http.post("/v1/completions", content=nested).status_code == 429
    assert server.peak_bytes() - before < 200 * MIB


def test_an_answer_that_nobody_reads_is_given_up(server, http):
    with ExitStack() as stack:
        stream = unread_stream(stack, server, [scored(2000)] * 4)
        server.process.wait_for_log("method=GenerateStream")
        with pytest.raises(grpc.RpcError):
            list(stream)
        body = {"prompt": random_tokens(1000), "n": 10, "echo": True, "logprobs": 20}
        steps = Metrics(http)("loraplex_steps_total")
        unread_post(stack, server, body | {"return_tokens_as_token_ids": True, "max_tokens": 0})
        wait_until(lambda: Metrics(http)("loraplex_steps_total") > steps)
        wait_until(lambda: charged(http) == 0)


def test_messages_that_overfill_the_buffers_of_grpc_leave_no_call_hanging(model, flags):
    with serve(model, **flags) as server:
        calls = [call(server.channel, "Inference/Generate", EMPTY_PROMPTS, []) for _ in range(48)]
        assert {each.code() for each in calls} <= REFUSALS
        await_small_call(server)
        assert server.peak_bytes() < 1e9


def test_bad_flags(model):
    assert "--request_memory_bytes" in refusal(model, request_memory_bytes=1000)
    assert "--unread_timeout" in refusal(model, unread_timeout="0s")


def test_any_mix_is_served_or_refused_within_two_gigabytes(model, flags):
    """The load is several times 2 GB to a server that takes it all."""
    rng = random.Random(13)
    text = pb.TokenizeRequest(text="a" * 4 * MIB).SerializeToString()
    ids = pb.DetokenizeRequest(token_ids=[257] * MIB).SerializeToString()
    long_prompts = pb.GenerateRequest(prompts=[prompt([1] * 15_000)] * 1024).SerializeToString()
    scoring = {"prompt": random_tokens(1000), "echo": True, "logprobs": 20, "max_tokens": 1}
    bodies = [
        json.dumps(scoring | {"n": 512}).encode(),
        json.dumps(scoring | {"n": 8}).encode(),
        json.dumps({"messages": [{"role": "assistant"}] * 1000, "n": 1024}).encode(),
        b'{"metadata": [' + b"[]," * (5 * MIB) + b"[]]}",
        b'{"prompt": [' + b"1," * MIB + b"1]}",
        b'{"prompt": "' + b"a" * (15 * MIB) + b'"}',
    ]
    with (
        serve(model, request_memory_bytes="1GiB", **flags) as server,
        client_of(server) as http,
        ThreadPoolExecutor(16) as pool,
        ExitStack() as stack,
    ):

        def post(body):
            path = "/v1/chat/completions" if body.startswith(b'{"messages"') else "/v1/completions"
            try:
                return http.post(path, content=body).status_code
            except (httpx.WriteError, httpx.ReadError):
                return 429  # It was refused, and closed, while its body was still being sent.

        calls, posts, streams = [], [], []

        def send(method, wire, metadata=METADATA):
            calls.append(call(server.channel, f"Inference/{method}", wire, metadata))

        actions = [lambda: send("Tokenize", text)] * 100 + [lambda: send("Detokenize", ids)] * 10
        actions += [lambda: send("Generate", EMPTY_PROMPTS, rng.choice([[], METADATA]))] * 6
        actions += [lambda: send("Generate", long_prompts)] * 4
        actions += [lambda: posts.append(pool.submit(post, rng.choice(bodies)))] * 24
        actions += [lambda: streams.append(unread_stream(stack, server, [scored(1000)] * 4))] * 8
        actions += [lambda: unread_post(stack, server, scoring | {"n": 8, "stream": True})] * 4
        rng.shuffle(actions)
        for place, action in enumerate(actions):
            action()
            if place % 10 == 0:
                assert http.post("/v1/completions", json=SMALL).status_code == 200
        assert {each.code() for each in calls} <= {Code.OK, Code.INVALID_ARGUMENT, *REFUSALS}
        assert {each.result() for each in posts} <= {200, 400, 413, 429}
        await_small_call(server)
        assert server.peak_bytes() < 2e9
        stack.close()
        wait_until(lambda: charged(http) == 0)
