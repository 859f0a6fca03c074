"""The server as a process: its stderr, its memory, its version and what it leaves behind."""

import os
import re
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import torch
import yaml
from support.checkpoints import save_checkpoint
from support.cluster import leader_address
from support.kubernetes import CHART
from support.server import TIMEOUT_SECONDS, binary, refusal, scratch_folder, serve, wait_until
from support.web import Metrics
from transformers import LlamaConfig, LlamaForCausalLM

REQUEST = {"prompt": [1, 2, 3], "max_tokens": 1}
DROPPED = "loraplex_log_lines_dropped_total"


@pytest.fixture(scope="module")
def model():
    return save_checkpoint(scratch_folder())


@contextmanager
def pipe():
    ends = os.pipe()
    with open(ends[0], "rb") as reader, open(ends[1], "wb") as writer:
        yield reader, writer


@contextmanager
def serve_with_stderr(model, stderr, launcher=()):
    """Gives an HTTP client of a ready server, which must then stop cleanly on SIGTERM."""
    with leader_address() as address:
        flags = [f"--model={model}", f"--http_address={address}", "--grpc_address=127.0.0.1:0"]
        process = subprocess.Popen(
            [*launcher, binary(), "serve", "--threads=1", *flags], stderr=stderr
        )
        http = httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=TIMEOUT_SECONDS)

        def is_ready():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return http.get("/health").status_code == 200

        try:
            wait_until(is_ready)
            yield http
            process.terminate()
            assert process.wait(TIMEOUT_SECONDS) == 0
        finally:
            http.close()
            process.kill()


def test_a_full_stderr_costs_lines_and_nothing_else(model):
    with pipe() as (_, writer), serve_with_stderr(model, writer) as http:
        # Each leaves a line of about 1 kB, and the log's queue holds 1 MiB.
        long_line = {"json": REQUEST | {"model": " " * 255}, "headers": {"x-request-id": "x" * 128}}
        for _ in range(100):
            for _ in range(100):
                assert http.post("/v1/completions", **long_line).status_code == 404
            if Metrics(http)(DROPPED) > 0:
                break
        assert Metrics(http)(DROPPED) > 0
        assert http.post("/v1/completions", json=REQUEST).status_code == 200


def test_a_stderr_whose_reader_has_left_costs_lines_and_nothing_else(model):
    with pipe() as (reader, writer), serve_with_stderr(model, writer) as http:
        assert any(line.endswith(b" ready\n") for line in reader)
        assert Metrics(http)(DROPPED) == 0
        reader.close()
        for _ in range(3):
            assert http.post("/v1/completions", json=REQUEST).status_code == 200
        wait_until(lambda: Metrics(http)(DROPPED) >= 3)


def test_a_server_without_stderr_logs_into_no_other_file(model):
    with serve_with_stderr(model, None, ["sh", "-c", 'exec "$@" 2>&-', "sh"]) as http:
        assert http.post("/v1/completions", json=REQUEST).status_code == 200
        assert Metrics(http)(DROPPED) == 0


def test_a_kv_cache_larger_than_memory_is_refused_with_the_sizes(model):
    log = refusal(model, kv_cache_bytes="65536GiB", tensor_parallel=2)
    assert re.search(r"--kv_cache_bytes is 65536.00 GiB .* only [\d.]+ GiB of memory", log), log


@pytest.mark.parametrize(("flags", "value_bytes"), [({}, 2), ({"quantize": "w8a16"}, 1)])
def test_weights_larger_than_memory_are_refused_with_the_sizes(flags, value_bytes):
    sizes = {"hidden_size": 65536, "intermediate_size": 262144, "num_hidden_layers": 512}
    sizes |= {"num_attention_heads": 512, "num_key_value_heads": 64, "head_dim": 128}
    config = LlamaConfig(architectures=["LlamaForCausalLM"], tie_word_embeddings=True, **sizes)
    config.save_pretrained(folder := scratch_folder())
    with torch.device("meta"):
        wanted = LlamaForCausalLM(config).num_parameters() * value_bytes / 2**30
    log = refusal(folder, random_weights=True, dtype="bfloat16", **flags)
    found = re.search(r"weights need at least ([\d.]+) GiB .* [\d.]+ GiB is available", log)
    assert found and 0.999 * wanted < float(found[1]) <= wanted, log


def test_an_exit_leaves_nothing_in_shared_memory(model):
    with serve(model, threads=1) as server:
        files = list(Path("/dev/shm").glob(f"*_{server.process.popen.pid}_*"))
    if not files:
        pytest.skip("only LLVM's OpenMP runtime makes such a file")
    assert not any(file.exists() for file in files)


def test_the_binary_and_the_chart_have_one_version():
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["version"]
    assert subprocess.check_output([binary(), "--version"], text=True) == f"loraplex {version}\n"
