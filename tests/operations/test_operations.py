"""What an operator relies on: keys, TLS, limits, metrics, the log, probes and restarts."""

import json
import os
import resource
import shutil
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import httpx
import pytest
from support.api import (
    adapters_pb,
    adapters_services,
    fails_with,
    pb,
    prompt,
    random_tokens,
    services,
)
from support.checkpoints import save_byte_tokenizer, save_checkpoint
from support.cluster import leader_address, start_nodes
from support.endless import LONG_CONTEXT, bystander, endless_prompt, wait_until_idle
from support.parity import Case
from support.server import (
    TIMEOUT_SECONDS,
    Process,
    Server,
    binary,
    refusal,
    scratch_folder,
    serve,
    wait_until,
)
from support.web import ANY_PORT, Metrics, connect, http_client, http_port, raw_post

Code = grpc.StatusCode
NO_PROXY = [("grpc.enable_http_proxy", 0)]
SHORT = {"prompt": [1, 2, 3], "max_tokens": 4, "temperature": 0, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": LONG_CONTEXT - 3}
REQUEST = pb.GenerateRequest(prompts=[prompt([1, 2, 3])])


@pytest.fixture(scope="module")
def case():
    case = Case(save_checkpoint(scratch_folder(), max_position_embeddings=LONG_CONTEXT))
    save_byte_tokenizer(case.model)
    case.add("a")
    return case


@pytest.fixture(scope="module")
def flags(case):
    return {"adapter_dir": case.adapter_dir, "http_address": ANY_PORT, "threads": 1}


@pytest.fixture(scope="module")
def server(case, flags):
    with serve(case.model, log_format="json", **flags) as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    with http_client(server.process) as client:
        yield client


def is_serving(address, service):
    """Asks as the kubelet does. A HealthCheckRequest is one string field."""
    with grpc.insecure_channel(address, NO_PROXY) as channel:
        request = b"\x0a" + bytes([len(service)]) + service.encode()
        answer = channel.unary_unary("/grpc.health.v1.Health/Check")(request, TIMEOUT_SECONDS)
    return {b"\x08\x01": True, b"\x08\x02": False}[answer]


def code_of(call, request, **options):
    try:
        call(request, TIMEOUT_SECONDS, **options)
    except grpc.RpcError as error:
        return error.code()
    return Code.OK


def probe_address(process):
    return process.wait_for_log(r"answering probes on (\S+:\d+)")[1]


def run_client(*arguments, key=""):
    environment = os.environ | {"LORAPLEX_API_KEY": key}
    return subprocess.run([binary(), *arguments], env=environment, capture_output=True, text=True)


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def replace_file(path, content):
    """As the kubelet updates a Secret: the link is swapped."""
    target = scratch_folder() / path.name
    target.write_bytes(content)
    path.with_suffix(".new").symlink_to(target)
    path.with_suffix(".new").replace(path)


def test_metrics_count_both_fronts(server, http):
    before = Metrics(http)
    tokens = random_tokens(100)
    server.generate(prompt(tokens, "a", max_tokens=5))
    usage = http.post("/v1/completions", json=SHORT | {"model": "a", "prompt": tokens}).json()[
        "usage"
    ]
    http.post("/v1/completions", json=SHORT | {"model": "absent"})
    http.post("/v1/completions", content="{")
    with fails_with(Code.NOT_FOUND):
        server.load("absent")
    after = Metrics(http)

    def added(name, **labels):
        return after(f"loraplex_{name}", **labels) - before(f"loraplex_{name}", **labels)

    codes = ["OK", "NOT_FOUND", "INVALID_ARGUMENT"]
    assert [added("requests_total", code=code) for code in codes] == [2, 1, 1]
    assert (added("prompt_tokens_total"), added("output_tokens_total")) == (200, 9)
    assert (
        added("cached_prompt_tokens_total") == usage["prompt_tokens_details"]["cached_tokens"] > 0
    )
    for name, count in [
        ("time_to_first_token", 2),
        ("time_between_tokens", 7),
        ("request_duration", 2),
    ]:
        assert added(f"{name}_seconds_count") == count and added(f"{name}_seconds_sum") > 0
    assert added("adapter_requests_total") == added("adapter_requests_total", adapter="a") == 2
    assert added("adapter_output_tokens_total", adapter="a") == 9
    assert added("adapter_load_failures_total") == 1
    stats = server.stats()
    assert after("loraplex_adapter_loads_total") == stats.adapter_loads > 0
    assert after("loraplex_adapter_cache_bytes") == stats.loaded_adapter_bytes > 0
    assert after("loraplex_adapters_loaded") == stats.loaded_adapters
    blocks = {"block_size": stats.kv_block_tokens, "num_gpu_blocks": stats.kv_blocks_total}
    assert after.labels("vllm:cache_config_info") == [{k: str(v) for k, v in blocks.items()}]


def test_the_routers_gauges_follow_the_queue(case, flags):
    with (
        serve(case.model, max_step_tokens=1, **flags) as server,
        http_client(server.process) as http,
    ):
        stream = server.stream(endless_prompt("a"), endless_prompt("a"), endless_prompt("a"))
        next(stream)
        busy = Metrics(http)
        assert (busy("vllm:num_requests_running"), busy("vllm:num_requests_waiting")) == (1, 2)
        assert 0 < busy("vllm:kv_cache_usage_perc") < 1
        (adapters,) = busy.labels("vllm:lora_requests_info")
        assert (adapters["running_lora_adapters"], adapters["waiting_lora_adapters"]) == ("a", "")
        assert int(adapters["max_lora"]) > 1
        assert busy("vllm:lora_requests_info") == pytest.approx(time.time(), abs=TIMEOUT_SECONDS)
        stream.cancel()
        wait_until_idle(server)
        wait_until(lambda: Metrics(http)("vllm:num_requests_waiting") == 0)

        # The inference extension's protocol counts what is loaded and ready, in use or not.
        server.load("idle", path="a")
        assert Metrics(http)("vllm:lora_requests_info", running_lora_adapters="a,idle")
        server.unload("idle")
        assert Metrics(http)("vllm:lora_requests_info", running_lora_adapters="a")

        names = [f'many "{i}\\' for i in range(260)]
        for name in names:
            (case.adapter_dir / name).symlink_to("a")
        server.generate(*(prompt([1], name, max_tokens=1) for name in names))
        used = Metrics(http)
        assert len(used.labels("loraplex_adapter_requests_total")) == 257
        assert used("loraplex_adapter_requests_total", adapter="/other") == 5
        assert {"adapter": names[0]} in used.labels("loraplex_adapter_requests_total")


def test_the_log_is_json_with_request_ids_and_no_prompts(server, http):
    headers = {"x-request-id": "trace-1"}
    answer = http.post("/v1/completions", json=SHORT | {"prompt": "private"}, headers=headers)
    assert (answer.headers["x-request-id"], answer.json()["id"]) == ("trace-1", "cmpl-trace-1")
    http.post("/v1/completions", json={"prompt": "private", "private": 1, "model": '"\n\x1b'})
    with pytest.raises(grpc.RpcError) as caught:
        request = pb.GenerateRequest(prompts=[prompt("private", 'é "\n', max_tokens=-1)])
        server.stub.Generate(request, metadata=[("x-request-id", 'not "plain"')])
    given = dict(caught.value.trailing_metadata())["x-request-id"]
    server.process.wait_for_log(given)
    server.process.wait_for_log("trace-1")
    lines = {
        line.get("request_id"): line for line in map(json.loads, server.process.log.splitlines())
    }
    wanted = {"method": "/v1/completions", "code": "OK", "prompt_tokens": 7, "output_tokens": 4}
    assert wanted.items() <= lines["trace-1"].items()
    assert lines[given]["code"] == "INVALID_ARGUMENT" and len(given) == 32
    assert "private" not in server.process.log


def test_a_bad_request_harms_only_itself(server, http):
    limit = 16 << 20
    with bystander(server, "a"):
        for body, status, phrase in [
            (b" " * (limit + 1), 413, "over the limit"),
            (iter([b" " * limit, b"{}"]), 413, "over the limit"),
            (json.dumps({"prompt": "x" * (1 << 20), "n": 17}), 413, "each choice"),
            (b'{"prompt":' + b"[" * 100_000, 400, "nested more than 64"),
            (b'{"prompt": "\xff"}', 400, "not valid JSON"),
            (b'{"prompt": "a", "prompt": "b"}', 400, "duplicate key"),
            (b"", 400, "not valid JSON"),
        ]:
            response = http.post("/v1/completions", content=body)
            assert (response.status_code, phrase in response.text) == (status, True), response.text
        assert http.get("/health", headers={"x-long": "x" * 9000}).status_code == 400
        with fails_with(Code.RESOURCE_EXHAUSTED):
            server.generate(prompt("x" * limit))
        # The body of a request that is refused must not be read as the next request.
        with connect(server.process) as connection:
            inner = b"GET /health HTTP/1.1\r\n\r\n"
            connection.sendall(b"GET /metrics HTTP/1.1\r\nContent-Length: 24\r\n\r\n" + inner)
            assert read_all(connection).count(b"HTTP/1.1 ") == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled(server, http, stream):
    before = Metrics(http)("loraplex_requests_total", code="CANCELLED")
    with connect(server.process) as connection:
        connection.sendall(raw_post(ENDLESS | {"stream": stream}))
        wait_until(lambda: server.stats().running_sequences == 1)
    wait_until_idle(server)
    wait_until(lambda: Metrics(http)("loraplex_requests_total", code="CANCELLED") == before + 1)


def test_a_client_that_stops_reading_blocks_nobody_and_loses_nothing(server, http):
    # Its answer is several times what the kernel buffers.
    body = SHORT | {"stream": True, "logprobs": 20, "max_tokens": 100, "n": 80, "seed": 1}
    before = Metrics(http)("loraplex_requests_total", code="OK")
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", http_port(server.process)))
        request = raw_post(body | {"return_token_ids": True}).replace(b"HTTP/1.1", b"HTTP/1.0")
        stalled.sendall(request.replace(b"Host:", b"X-Request-Id: stalled\r\nHost:"))
        wait_until(lambda: Metrics(http)("loraplex_requests_total", code="OK") > before)
        assert http.post("/v1/completions", json=SHORT).status_code == 200
        # A request is logged once its answer has been written.
        assert "stalled" not in server.process.log
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        *events, done, _ = read_all(stalled).partition(b"\r\n\r\n")[2].split(b"\n\n")
    assert done == b"data: [DONE]"
    assert sum(len(json.loads(event[6:])["choices"][0]["token_ids"]) for event in events) == 8000


def test_hundreds_of_streams_fill_the_connections_and_probes_still_answer(case, flags):
    with serve(case.model, max_connections=300, **flags) as server, ExitStack() as stack:
        streams = [stack.enter_context(connect(server.process)) for _ in range(300)]
        for stream in streams:
            stream.sendall(raw_post(ENDLESS | {"stream": True}))
        for stream in streams:
            assert stream.recv(15) == b"HTTP/1.1 200 OK"
        with http_client(server.process) as http:
            refused = http.post("/v1/completions", json=SHORT)
            assert (refused.status_code, "--max_connections" in refused.text) == (429, True)
            assert http.get("/health").status_code == 200
            assert Metrics(http)("vllm:num_requests_running") == 300
            stack.close()
            wait_until(lambda: http.post("/v1/completions", json=SHORT).status_code == 200)
        taken = f"127.0.0.1:{http_port(server.process)}"
        assert f"cannot listen on {taken} (--http_address)" in refusal(
            case.model, http_address=taken
        )


def test_keys(case, flags, tmp_path):
    api, admin = tmp_path / "api", tmp_path / "admin"
    replace_file(api, b"\xef\xbb\xbfsk-first\r\n\r\n#sk-retired\r\n  sk-%41second ")
    replace_file(admin, b"sk-admin\n")
    with (
        serve(case.model, api_keys_file=api, admin_keys_file=admin, **flags) as server,
        http_client(server.process) as http,
    ):
        adapters = adapters_services.AdaptersStub(server.channel)

        def outcomes(key):
            """Of generating, listing and changing adapters."""
            headers = {"authorization": f"Bearer {key}"} if key else {}
            calls = [
                (server.stub.Generate, REQUEST),
                (adapters.ListAdapters, adapters_pb.ListAdaptersRequest(page_size=1)),
                (adapters.LoadAdapter, adapters_pb.LoadAdapterRequest(adapter_id="a")),
            ]
            codes = [code_of(call, r, metadata=list(headers.items())) for call, r in calls]
            statuses = [
                http.post("/v1/completions", json=SHORT, headers=headers).status_code,
                http.get("/v1/models/a", headers=headers).status_code,
                http.post(
                    "/v1/load_lora_adapter", json={"lora_name": "a"}, headers=headers
                ).status_code,
            ]
            same = {Code.OK: 200, Code.UNAUTHENTICATED: 401, Code.PERMISSION_DENIED: 403}
            assert [same[code] for code in codes] == statuses
            return statuses

        held = [("authorization", "bearer sk-first")]
        stream = server.stub.GenerateStream(
            pb.GenerateRequest(prompts=[endless_prompt()]), metadata=held
        )
        next(stream)
        for key in ["", "sk-wrong", "sk-firs", "#sk-retired", "sk-retired", "sk-Asecond"]:
            assert outcomes(key) == [401, 401, 401], key
        assert outcomes("sk-first") == outcomes("sk-%41second") == [200, 200, 403]
        assert outcomes("sk-admin") == [200, 200, 200]
        for call in [
            server.info,
            lambda: list(server.stream(prompt([1]))),
            lambda: server.stub.Tokenize(pb.TokenizeRequest(text="a")),
            lambda: server.stub.Detokenize(pb.DetokenizeRequest(token_ids=[1])),
        ]:
            with fails_with(Code.UNAUTHENTICATED, "Bearer"):
                call()
        pin = adapters.PinAdapter.future(
            adapters_pb.PinAdapterRequest(adapter_id="a"), metadata=held
        )
        unload = adapters.UnloadAdapter.future(adapters_pb.UnloadAdapterRequest(), metadata=held)
        assert pin.code() == unload.code() == Code.PERMISSION_DENIED
        assert http.get("/health").status_code == 200 and is_serving(server.address, "")
        assert Metrics(http)("loraplex_requests_total", code="UNAUTHENTICATED") == 13

        address = f"--grpc_address={server.address}"
        assert (
            run_client("generate", address, "--max_tokens=1", "a", key="sk-first").returncode == 0
        )
        assert (
            "PERMISSION_DENIED"
            in run_client("adapters", address, "pin", "a", key="sk-first").stderr
        )
        assert (
            run_client("adapters", address, f"--api_key_file={admin}", "pin", "a").returncode == 0
        )

        replace_file(api, b"two words\n")
        server.process.wait_for_log("line 1: .*; the last good keys stay")
        assert (outcomes(""), outcomes("sk-first")) == ([401] * 3, [200, 200, 403])
        replace_file(api, b"sk-next\n")
        server.process.wait_for_log("read the keys again")
        assert (outcomes("sk-first"), outcomes("sk-next")) == ([401] * 3, [200, 200, 403])
        replace_file(api, b"# revoked\n")
        revoked = [("authorization", "Bearer sk-next")]
        wait_until(lambda: code_of(server.stub.Generate, REQUEST, metadata=revoked) != Code.OK)
        assert outcomes("sk-next") == [401] * 3
        assert outcomes("") == [401] * 3
        assert stream.is_active() and next(stream).outputs
        stream.cancel()
    assert "sk-" not in server.process.log


def test_with_keys_metrics_name_adapters_only_to_a_key_or_on_their_own_port(case, flags, tmp_path):
    (keys := tmp_path / "keys").write_text("sk-user\n")
    shutil.copytree(case.adapter_dir / "a", tmp_path / "acme-legal")
    settings = {"api_keys_file": keys, "metrics_address": ANY_PORT, "adapter_dir": tmp_path}
    user = {"authorization": "Bearer sk-user"}
    with serve(case.model, **flags | settings) as server, http_client(server.process) as http:
        body = SHORT | {"model": "acme-legal"}
        http.post("/v1/completions", json=body, headers=user).raise_for_status()
        for headers in [{}, {"authorization": "Bearer sk-wrong"}]:
            text = http.get("/metrics", headers=headers).text
            assert "acme" not in text and 'loraplex_requests_total{code="OK"} 1' in text
        assert Metrics(http)("vllm:lora_requests_info", running_lora_adapters="")

        address = server.process.wait_for_log(r"serving metrics on (\S+:\d+)")[1]
        with (
            http_client(server.process, headers=user) as scraper,
            httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=None) as router,
        ):
            for metrics in map(Metrics, [scraper, router]):
                assert metrics("loraplex_adapter_requests_total", adapter="acme-legal") == 1
                assert metrics("vllm:lora_requests_info", running_lora_adapters="acme-legal")
            assert router.get("/v1/models").status_code == 404


def test_files_that_change_while_descriptors_run_out_are_read_later(case, flags, tmp_path):
    keys, manifest = tmp_path / "keys", tmp_path / "manifest"
    replace_file(keys, b"sk-old\n")
    replace_file(manifest, b'{"version": 1, "adapters": {}}')
    with serve(case.model, api_keys_file=keys, adapter_manifest=manifest, **flags) as server:
        process = server.process
        limits = resource.prlimit(process.popen.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(process.popen.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        replace_file(keys, b"sk-new\n")
        replace_file(manifest, b'{"version": 1, "adapters": {"late": {"path": "a"}}}')
        process.wait_for_log("--api_keys_file: .*too many open files")
        process.wait_for_log("--adapter_manifest: .*too many open files")
        # Several more reads fail meanwhile.
        time.sleep(0.6)
        resource.prlimit(process.popen.pid, resource.RLIMIT_NOFILE, limits)
        process.wait_for_log("read the keys again")
        assert process.log.count("the last good keys stay") == 1
        with http_client(process) as http:

            def status(key):
                headers = {"authorization": f"Bearer {key}"}
                return http.get("/v1/models/late", headers=headers).status_code

            assert status("sk-old") == 401
            wait_until(lambda: status("sk-new") == 200)


@pytest.fixture(scope="module")
def pem():
    """NAME.crt and NAME.key, each signed by itself."""
    folder = scratch_folder()
    for name in ["server", "renewed", "client", "stranger"]:
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        command += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        command += f" -keyout {name}.key -out {name}.crt"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(case, flags, pem, tmp_path, mutual):
    (tmp_path / "tls").symlink_to(shutil.copytree(pem, tmp_path / "first"))
    files = {
        "tls_cert_file": tmp_path / "tls/server.crt",
        "tls_key_file": tmp_path / "tls/server.key",
    }
    files |= {"tls_client_ca_file": pem / "client.crt"} if mutual else {}
    with serve(case.model, probe_address=ANY_PORT, log_format="json", **flags | files) as server:

        def fronts_answer(trusted, identity=None):
            context = ssl.create_default_context(cafile=pem / f"{trusted}.crt")
            own = [pem / f"{identity}.key", pem / f"{identity}.crt"] if identity else []
            if own:
                context.load_cert_chain(*own[::-1])
            with http_client(server.process, "https", verify=context) as http:
                try:
                    over_http = (
                        "[DONE]" in http.post("/v1/completions", json=SHORT | {"stream": True}).text
                    )
                except httpx.TransportError:
                    over_http = False
            texts = [file.read_bytes() for file in [pem / f"{trusted}.crt", *own]]
            credentials = grpc.ssl_channel_credentials(*texts)
            with grpc.secure_channel(server.address, credentials, NO_PROXY) as channel:
                code = code_of(services.InferenceStub(channel).Generate, REQUEST)
            return [over_http, code == Code.OK]

        assert fronts_answer("server", "client") == [True, True]
        assert fronts_answer("server") == fronts_answer("server", "stranger") == [not mutual] * 2
        with fails_with(Code.UNAVAILABLE):
            server.info()
        with http_client(server.process) as plain, pytest.raises(httpx.TransportError):
            plain.get("/health")

        probes = probe_address(server.process)
        assert all(is_serving(probes, service) for service in ["", "readiness", "liveness"])
        with grpc.insecure_channel(probes, NO_PROXY) as channel, fails_with(Code.UNIMPLEMENTED):
            services.InferenceStub(channel).Generate(REQUEST)

        arguments = ["adapters", "list", f"--grpc_address={server.address}"]
        arguments += [f"--tls_ca_file={pem}/server.crt"]
        assert (run_client(*arguments).returncode == 0) == (not mutual)
        arguments += [f"--tls_cert_file={pem}/client.crt", f"--tls_key_file={pem}/client.key"]
        assert run_client(*arguments).returncode == 0

        if mutual:
            shutil.copy(pem / "stranger.key", files["tls_key_file"])
            server.process.wait_for_log("the last good certificates stay")
            assert fronts_answer("server", "client") == [True, True]
            second = shutil.copytree(pem, tmp_path / "second")
            for suffix in ["crt", "key"]:
                (second / f"renewed.{suffix}").replace(second / f"server.{suffix}")
            (tmp_path / "next").symlink_to(second)
            (tmp_path / "next").replace(tmp_path / "tls")
            server.process.wait_for_log("read the certificates again")
            assert fronts_answer("renewed", "client") == [True, True]
    # gRPC's own complaints about the handshakes are JSON too.
    assert all(json.loads(line) for line in server.process.log.splitlines())


def test_security_settings_that_cannot_work_stop_the_start(case, pem, tmp_path):
    (tmp_path / "wide").write_text("sk-secret\r\n", encoding="utf-16")
    (tmp_path / "short").write_text("secret\n")
    own = {"tls_cert_file": pem / "server.crt", "tls_key_file": pem / "server.key"}
    for settings, phrase in [
        ({"api_keys_file": tmp_path / "absent"}, "--api_keys_file: absent"),
        ({"admin_keys_file": tmp_path / "wide"}, "saved as UTF-8"),
        ({"rank_secret_file": tmp_path / "short"}, "at least 16 characters"),
        ({"tls_client_ca_file": pem / "client.crt"}, "both --tls_cert_file and --tls_key_file"),
        (own | {"tls_key_file": pem / "client.key"}, "key of --tls_cert_file"),
        (own | {"tls_client_ca_file": tmp_path / "wide"}, "--tls_client_ca_file"),
    ]:
        assert phrase in refusal(case.model, **settings)


def test_ranks_off_loopback_need_a_secret_before_the_model_is_looked_for(tmp_path):
    log = refusal(tmp_path / "absent", nodes=2, leader_address="leader.invalid")
    assert "--rank_secret_file" in log and "absent" not in log


def test_only_a_node_with_the_secret_joins(case, tmp_path):
    (own := tmp_path / "own").write_text("the-secret-of-this-group\n")
    (other := tmp_path / "other").write_text("the-secret-of-another-group\n")
    with leader_address() as address:
        group = {"nodes": 2, "leader_address": address, "threads": 1, "shutdown_grace": "0s"}
        with Process(case.model, rank_secret_file=own, **group) as leader:
            log = refusal(case.model, node_rank=1, rank_secret_file=other, **group)
            assert "another --rank_secret_file" in log
            with Process(case.model, node_rank=1, rank_secret_file=own, **group):
                assert Server(leader).generate(prompt([1, 2, 3]))[0].token_ids
    assert "Refused" in leader.log and "the-secret" not in leader.log + log


def test_a_loading_server_is_live_but_not_ready(case, flags):
    # It waits for a node that never comes.
    with (
        leader_address() as address,
        Process(
            case.model, nodes=2, tensor_parallel=2, leader_address=address, **flags | {"threads": 2}
        ) as process,
        http_client(process) as http,
    ):
        paths = ["/health", "/health/ready", "/health/live", "/metrics", "/v1/models"]
        assert [http.get(path).status_code for path in paths] == [503, 503, 200, 200, 503]


def test_sigterm_drains_a_leader_and_its_worker(case, flags):
    settings = flags | {"threads": 1, "probe_address": ANY_PORT, "shutdown_grace": "2m"}
    with start_nodes(case.model, 2, tensor_parallel=2, **settings) as nodes:
        server = Server(nodes[0])
        probes = [probe_address(node) for node in nodes]
        assert all(is_serving(address, "readiness") for address in probes)
        with (
            http_client(nodes[0]) as http,
            http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response,
        ):
            stream = server.stream(endless_prompt())
            next(stream)
            for node in nodes:
                node.popen.terminate()
            wait_until(lambda: not any(is_serving(address, "readiness") for address in probes))
            assert all(is_serving(address, "liveness") for address in [*probes, server.address])
            assert [http.get(path).status_code for path in ["/health", "/health/live"]] == [
                503,
                200,
            ]
            assert http.post("/v1/completions", json=SHORT).status_code == 503
            steps = Metrics(http)("loraplex_steps_total")
            wait_until(lambda: Metrics(http)("loraplex_steps_total") > steps + 10)

            nodes[0].popen.terminate()
            *_, error, done = filter(None, response.iter_lines())
            assert (json.loads(error[6:])["error"]["code"], done) == ("unavailable", "data: [DONE]")
            with fails_with(Code.UNAVAILABLE, "shutting down"):
                list(stream)
        assert [node.popen.wait(TIMEOUT_SECONDS) for node in nodes] == [0, 0]


def test_calls_that_keep_coming_until_the_end_can_all_be_retried(case, flags):
    """The codes are those that the service config of docs/operations.md retries."""
    with serve(case.model, shutdown_grace="200ms", **flags) as server:
        process = server.process.popen
        stream = server.stream(endless_prompt())
        next(stream)
        process.terminate()
        codes = set()

        def has_ended():
            codes.add(code_of(server.stub.Generate, REQUEST))
            return process.poll() is not None

        wait_until(has_ended)
        assert codes <= {Code.OK, Code.UNAVAILABLE, Code.CANCELLED}
        with fails_with(Code.UNAVAILABLE):
            list(stream)


def test_two_replicas_restart_in_turn_and_lose_no_request(case):
    """The client has the service config of docs/operations.md, less its retries."""
    config = {
        "loadBalancingConfig": [{"round_robin": {}}],
        "healthCheckConfig": {"serviceName": ""},
    }
    options = [("grpc.service_config", json.dumps(config)), ("grpc.enable_retries", 0), *NO_PROXY]
    options += [(f"grpc.{bound}_reconnect_backoff_ms", 100) for bound in ["initial", "max"]]
    request = pb.GenerateRequest(prompts=[prompt([1, 2, 3], "a", max_tokens=50)])
    stopping = threading.Event()

    with ExitStack() as stack:

        def start(address):
            settings = {"adapter_dir": case.adapter_dir, "threads": 1, "shutdown_delay": "1s"}
            return Server(
                stack.enter_context(Process(case.model, grpc_address=address, **settings))
            )

        def await_traffic(replica):
            wait_until(lambda: replica.process.log.count("GenerateStream code=OK") >= 10)

        def load():
            answers = 0
            while not stopping.is_set():
                messages = stub.GenerateStream(request, TIMEOUT_SECONDS, wait_for_ready=True)
                assert [t for m in messages for t in m.outputs[0].token_ids] == expected
                answers += 1
            return answers

        replicas = [start(stack.enter_context(leader_address())) for _ in range(2)]
        expected = replicas[0].stub.Generate(request).outputs[0].token_ids
        target = "ipv4:" + ",".join(replica.address for replica in replicas)
        stub = services.InferenceStub(stack.enter_context(grpc.insecure_channel(target, options)))
        pool = stack.enter_context(ThreadPoolExecutor(8))
        stack.callback(stopping.set)
        clients = [pool.submit(load) for _ in range(8)]
        for old in replicas[:2]:
            await_traffic(old)
            old.process.popen.terminate()
            assert old.process.popen.wait(TIMEOUT_SECONDS) == 0
            replicas.append(start(old.address))
            await_traffic(replicas[-1])
        stopping.set()
        answers = sum(client.result() for client in clients)
        logs = [replica.process for replica in replicas]
        wait_until(lambda: sum(p.log.count("GenerateStream code=OK") for p in logs) == answers)
