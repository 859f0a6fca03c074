"""The binary as a user runs it: help, errors, signals, and the subcommands but `serve`."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file
from support.api import ROOT, prompt
from support.checkpoints import (
    ADAPTER_WEIGHTS,
    ATTENTION,
    edit_tensors,
    save_adapter,
    save_byte_tokenizer,
    save_checkpoint,
)
from support.oracle import Oracle
from support.server import TIMEOUT_SECONDS, Process, binary, refusal, serve

TOKENS = [5, 80, 200, 17, 33]
IDS = "--token_ids=" + ",".join(map(str, TOKENS))


def run(*arguments, columns=100):
    return subprocess.run(
        [binary(), *arguments],
        env=os.environ | {"COLUMNS": str(columns)},
        capture_output=True,
        timeout=TIMEOUT_SECONDS,
    )


def output(*arguments, **options):
    result = run(*arguments, **options)
    assert (result.returncode, result.stderr) == (0, b"")
    return result.stdout.decode()


def error(*arguments):
    result = run(*arguments)
    assert result.returncode > 0
    assert result.stdout == b""
    (line,) = result.stderr.decode().splitlines()
    return line


def write_adapters(model, folder, count, *flags):
    arguments = [f"--model={model}", f"--write_adapters={folder}", f"--num_adapters={count}"]
    return ["bench", *arguments, *flags]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("model"))
    save_byte_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for name in "base", "other":
        save_adapter(model, folder / name)
    output(*write_adapters(model, folder, 5))
    return folder


@pytest.fixture(scope="module")
def server(model, adapters):
    with serve(model, adapter_dir=adapters, dtype="float32", threads=1) as server:
        yield server


@pytest.fixture
def address(server):
    return f"--grpc_address={server.address}"


def test_help_lists_only_a_commands_own_flags():
    own = {
        "serve": ["kv_cache_bytes", "dtype"],
        "generate": ["temperature"],
        "classify": [],
        "adapters": ["pin"],
        "check": ["dtype"],
        "bench": ["workload"],
        "keys": [],
    }
    assert re.findall(r"^  (\w+) ", output("--help"), re.M) == list(own)
    pages = "cli.md", "load-testing.md"
    documented = "".join((ROOT / "docs" / page).read_text() for page in pages)
    for command, flags in own.items():
        text = output(command, "--help", columns=80)
        listed = set(re.findall(r"^  --(\w+)", text, re.M))
        assert listed & set().union(*own.values()) == set(flags)
        assert all(f"--{name}" in documented for name in listed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no command"),
        (["\x1b[2Jserve\n"], r'unknown command "\x1b[2Jserve "'),
        (["serve"], "--model is required"),
        (["serve", "--temperature=1"], 'unknown flag "--temperature"'),
        (["serve", "--kv_cache_bytes=1GB"], "KiB, MiB or GiB"),
    ],
)
def test_bad_usage_is_one_line(arguments, message):
    assert message in error(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate"], "either as TEXT or as --token_ids"),
        (["generate", "text", IDS], "either as TEXT or as --token_ids"),
        (["generate", "--token_ids=1,x"], '"x" is not a token id'),
        (["generate", b"\xff"], "the prompt is not UTF-8"),
        (["generate", "--token_ids=9999"], "INVALID_ARGUMENT"),
        (["generate", "--adapters=other,missing", "--max_tokens=1", "text"], "NOT_FOUND"),
        (["generate", "--mix=other", "text"], '"other" is not ID=WEIGHT'),
        (["adapters", "load"], "load ID [PATH]"),
        (["adapters", "list", "--pin"], "go with load"),
        (["adapters", "load", "x", "../other"], "relative to --adapter_dir"),
        (["adapters", "unload", "missing"], "NOT_FOUND"),
        (["adapters", "unload", "x", "--json"], "--json goes with list"),
        (["bench", "--adapters=a", "--num_adapters=1"], "not both"),
        (["bench", "--adapters=a,,b"], "--adapters: "),
        (["bench", "--zipf=1"], "needs --num_adapters"),
        (["bench", "--workload=cpu-2"], "cpu-16"),
        (["bench", "--workload=gpu-1"], "context of 256"),
        (["bench", "--num_adapters=6"], "synthetic-5"),
    ],
)
def test_a_failed_client_says_why_in_one_line(address, arguments, message):
    assert message in error(*arguments, address)


@pytest.mark.parametrize("arguments", [["generate", "text"], ["bench"]])
def test_a_client_names_the_address_that_it_cannot_reach(arguments):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*closed.getsockname())
        assert f"UNAVAILABLE from {address}" in error(*arguments, f"--grpc_address={address}")


def test_a_taken_port_is_one_line(model, server, address):
    assert f"cannot listen on {server.address}" in error("serve", f"--model={model}", address)


def test_serve_reads_its_place_from_the_environment_unless_a_flag_says(model):
    variables = {"LWS_GROUP_SIZE": "many"}
    assert 'bad value "many" in $LWS_GROUP_SIZE' in refusal(model, variables)
    with serve(model, variables, nodes=1, kv_cache_bytes="1.5MiB", threads=1) as server:
        assert 2**20 < server.info().kv_cache_bytes <= 1.5 * 2**20
        server.process.popen.send_signal(signal.SIGINT)
        assert server.process.popen.wait(TIMEOUT_SECONDS) == 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_server_that_is_still_loading(stop, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(TIMEOUT_SECONDS)
        variables = {
            "HF_ENDPOINT": "http://{}:{}".format(*silent_hub.getsockname()),
            "HF_HOME": tmp_path,
            "HF_HUB_CACHE": tmp_path,
            "HF_HUB_OFFLINE": None,
            "no_proxy": "*",
        }
        with Process("some/model", variables) as process, silent_hub.accept()[0]:
            process.popen.send_signal(stop)
            assert process.popen.wait(TIMEOUT_SECONDS) == 0


def test_generate_shows_pefts_answers_side_by_side_from_one_batch(model, adapters):
    with serve(model, adapter_dir=adapters, dtype="float32", threads=1) as server:
        flags = ["--adapters=base,other", "--base", "--max_tokens=12", "--ignore_eos", IDS]
        table = output("generate", f"--grpc_address={server.address}", *flags, columns=60)
        assert server.stats().max_step_adapters == 2
    titles, rule, *rows = table.splitlines()
    assert [title.strip() for title in titles.split("│")] == ["(base model)", "base", "other"]
    assert len(rule) == 60 and len(rows) > 1
    assert all(len(row) <= 60 for row in rows)

    oracle = Oracle(model, adapters)
    columns = zip(*(row.split("│") for row in rows), strict=True)
    answers = [[int(token) for token in " ".join(column).split()] for column in columns]
    assert len(set(map(tuple, answers))) == 3
    for adapter, answer in zip(["", "base", "other"], answers, strict=True):
        greedy = oracle.logprobs(TOKENS + answer, adapter).argmax(-1)
        assert answer == greedy[len(TOKENS) - 1 : -1].tolist()
        assert len(answer) == 12


def test_generate_streams_text_with_control_characters_escaped(server, address):
    (expected,) = server.generate(prompt("hello", "other", max_tokens=200, temperature=3, seed=1))
    controls = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
    assert controls.search(expected.text)
    flags = ["--adapters=other", "--max_tokens=200", "--temperature=3", "--seed=1", "--ignore_eos"]
    text = output("generate", address, *flags, "hello")
    assert not controls.search(text)
    unescaped = re.sub(r"\\x(\w\w)|\\u(\w{4})", lambda m: chr(int(m[1] or m[2], 16)), text)
    assert unescaped == expected.text + "\n"


@pytest.mark.parametrize("sampling", [{"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.5}])
def test_generate_passes_sampling_flags_on(server, address, sampling):
    common = {"max_tokens": 20, "temperature": 1.5, "seed": 7, "ignore_eos": True}
    expected, unfiltered = server.generate(
        prompt(TOKENS, **common, **sampling), prompt(TOKENS, **common)
    )
    assert expected.token_ids != unfiltered.token_ids
    flags = [f"--{name}={value}" for name, value in (common | sampling).items()]
    assert output("generate", address, IDS, *flags).split() == list(map(str, expected.token_ids))


def test_generate_stops_where_it_is_told(server, address):
    (whole,) = server.generate(prompt(TOKENS, max_tokens=40))
    ids = list(whole.token_ids)
    flags = ["generate", address, IDS, "--ignore_eos", "--max_tokens=40"]
    stopped = output(*flags, f"--stop_token_ids={ids[5]}").split()
    assert stopped == list(map(str, ids[: ids.index(ids[5]) + 1]))
    letter = re.findall(r"[a-z]", whole.text)[0]
    (expected,) = server.generate(prompt(TOKENS, max_tokens=40, stop=[letter]))
    assert output(*flags, f"--stop={letter}").split() == list(map(str, expected.token_ids))


def test_generate_sends_a_mix(server, address):
    request = prompt(TOKENS, max_tokens=20)
    request.adapters.add(adapter_id="base", weight=0.7)
    request.adapters.add(adapter_id="other", weight=-0.5)
    flags = ["--mix=base=0.7,other=-0.5", "--max_tokens=20", "--ignore_eos", IDS]
    expected = server.generate(request)[0].token_ids
    assert output("generate", address, *flags).split() == list(map(str, expected))
    assert "0.7 base + -0.5 other" in output("generate", address, "--base", *flags)


def test_adapters_changes_and_lists(server, address):
    def row(*arguments):
        lines = output("adapters", address, *arguments).splitlines()
        return next((line.split() for line in lines if " alias " in line), None)

    loaded = row("load", "alias", "base", "--pin")
    adapter = server.list_adapters()["alias"]
    expected = [adapter.digest[:12], "4", str(adapter.bytes), "host", "yes", "0", "0"]
    assert loaded == row("list") == [*expected, "alias", "(base)"]
    assert "ALREADY_EXISTS" in error("adapters", address, "load", "alias", "other")
    assert row("replace", "alias", "other")[0] != loaded[0]
    assert [row(action, "alias")[4] for action in ("unpin", "pin")] == ["no", "yes"]
    assert output("adapters", address, "unload", "alias") == ""
    assert row("list") is None


def test_check_gives_the_servers_verdict(model, adapters, server, tmp_path):
    report = output("check", f"--model={model}", "--dtype=float32", adapters / "other")
    served = server.load("other")
    for phrase in "yes", served.digest, f"{served.bytes} bytes", "q_proj":
        assert phrase in report
    pickled = shutil.copytree(adapters / "other", tmp_path / "pickled")
    (pickled / ADAPTER_WEIGHTS).rename(pickled / "adapter_model.bin")
    assert "adapter_model.bin" in error("check", f"--model={model}", pickled)
    assert "no such folder" in error("check", f"--model={model}", tmp_path / "missing")


def test_check_reports_on_every_folder(model, adapters, tmp_path):
    folders = [adapters / "base", tmp_path, adapters / "other"]
    result = run("check", f"--model={model}", *folders)
    assert (result.returncode, result.stderr) == (1, b"loraplex check: 1 of 3 adapters failed\n")
    first, failed, last = result.stdout.decode().split("\n\n")
    assert f"{tmp_path}\nloads       no: " in failed and "adapter_config.json" in failed
    assert first.startswith(f"adapter     {folders[0]}\nloads       yes")
    assert last == f"adapter     {folders[2]}\n" + output("check", f"--model={model}", folders[2])


def test_bench_uses_named_adapters_and_the_list_as_json_shows_it(server, address):
    def listed():
        entries = json.loads(output("adapters", "list", "--json", address))["adapters"]
        return {entry["adapter_id"]: entry for entry in entries}

    loaded = server.load("acme/x", path="other")
    before = listed()
    sizes = ["--requests=6", "--repeats=1", "--prompt-tokens=4", "--output-tokens=2"]
    output("bench", address, "--adapters=acme/x,base", "--no-warm-up", *sizes)
    after = listed()
    server.unload("acme/x")
    calls = {id: after[id]["total_calls"] - before[id]["total_calls"] for id in after}
    assert {id: count for id, count in calls.items() if count} == {"acme/x": 3, "base": 3}
    expected = {"path": "other", "digest": loaded.digest, "bytes": loaded.bytes, "tier": "host"}
    assert expected.items() <= after["acme/x"].items()


def test_bench_counts_what_the_server_computed(server, address):
    sizes = ["--concurrency=4", "--requests=6", "--prompt_tokens=20", "--output_tokens=10"]
    before = server.stats().computed_tokens
    report = json.loads(output("bench", address, "--json", "--num_adapters=5", *sizes))
    # A request's last token is sampled but never computed. The warm-up is 16 + 4 tokens long.
    assert server.stats().computed_tokens - before == 3 * 6 * (20 + 9) + 5 * (16 + 3)
    assert report["server"]["weight_bytes"] == server.info().weight_bytes
    assert report["server"]["loaded_adapter_bytes"] > 0
    counts = {
        "output_tokens_per_second": 3,
        "time_to_first_token_ms": 3 * 6,
        "time_between_tokens_ms": 3 * 6 * 9,
    }
    for name, count in counts.items():
        values = report[name]
        assert values["count"] == count
        assert 0 <= values["min"] <= values["p50"] <= values["p99"] <= values["max"] > 0


def test_bench_prints_a_table_for_the_standard_workload(address):
    table = output("bench", address, "--repeats=1")
    assert "cpu-16: 16 requests, 16 at once, 128 + 64 tokens" in table
    assert re.search(r"throughput +[\d.]+ output tokens/s", table)
    for row in "time to first token", "time between tokens":
        assert re.search(row + r"( +[\d.]+){5}\n", table)


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


@pytest.mark.parametrize(
    ("family", "config", "dtype"),
    [
        ("llama", {}, "bfloat16"),
        ("qwen2", {}, "float16"),
        ("qwen3", {"head_dim": 14}, "float32"),
        ("mixtral", {"num_local_experts": 4}, "float32"),
        ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 40}, "float32"),
        ("qwen3_moe", EXPERTS, "bfloat16"),
    ],
)
def test_peft_applies_every_pair_of_a_synthetic_adapter(tmp_path, family, config, dtype):
    model = save_checkpoint(tmp_path / "model", family, **config)
    flags = ["--adapter_rank=3", f"--adapter_dtype={dtype}", "--adapter_prefix=a"]
    output(*write_adapters(model, tmp_path, 2, *flags))
    first, second = (load_file(tmp_path / name / ADAPTER_WEIGHTS) for name in ("a0", "a1"))
    for name, tensor in first.items():
        assert tensor.dtype == getattr(torch, dtype) and 3 in tensor.shape
        assert tensor.all() and not tensor.equal(second[name])

    # The same adapter, folded by name into every projection of the checkpoint.
    merged = shutil.copytree(model, tmp_path / "merged")
    projection = re.compile(rf"(.*\.({'|'.join(ATTENTION)}|(gate|up|down)_proj|w[123]))\.weight")
    with edit_tensors(merged / "model.safetensors") as weights:
        for match in filter(None, map(projection.fullmatch, weights)):
            a, b = (first.pop(f"base_model.model.{match[1]}.lora_{part}.weight") for part in "AB")
            weights[match[0]] = weights[match[0]] + b.float() @ a.float()
    assert not first

    oracle = Oracle(model, tmp_path)
    expected = Oracle(merged, tmp_path).logprobs(TOKENS)
    torch.testing.assert_close(oracle.logprobs(TOKENS, "a0"), expected, atol=1e-4, rtol=0)
    assert (oracle.logprobs(TOKENS) - expected).abs().max() > 0.1


def test_writing_adapters_is_repeatable_and_overwrites_nothing(model, tmp_path):
    for name in "one", "two":
        output(*write_adapters(model, tmp_path / name, 2, "--seed=4"))
    one, two = (tmp_path / name / "synthetic-1" / ADAPTER_WEIGHTS for name in ("one", "two"))
    shutil.rmtree(tmp_path / "one" / "synthetic-0")
    assert "synthetic-1 exists already" in error(*write_adapters(model, tmp_path / "one", 2))
    assert os.listdir(tmp_path / "one") == ["synthetic-1"]
    assert one.read_bytes() == two.read_bytes()


@pytest.fixture
def ceilings(tmp_path):
    """Reports a bandwidth that no decode can reach."""
    program = tmp_path / "ceilings"
    program.write_text('#!/bin/sh\necho \'{"read_bytes_per_second": 1e15, "gemm_flops": 1e9}\'\n')
    program.chmod(0o755)
    return program


def run_benchmark(script, model, *flags):
    """One round of a script in bench/, at a tiny size."""
    sizes = ["--concurrency=2", "--prompt_tokens=8", "--output_tokens=4", "--rounds=1"]
    paths = [f"--model={model}", f"--binary={binary()}"]
    return subprocess.run(
        [sys.executable, ROOT / "bench" / script, "--threads=1", *sizes, *paths, *flags],
        capture_output=True,
        text=True,
        timeout=5 * TIMEOUT_SECONDS,
    )


def test_the_comparison_runs_and_reports_a_miss(model, ceilings, tmp_path):
    plot = tmp_path / "plot.svg"
    result = run_benchmark("compare.py", model, f"--ceilings={ceilings}", f"--plot={plot}")
    assert len(re.findall(r"target: .*(met|MISSED)", result.stdout)) == 8, result.stderr
    assert re.search(r"decode against bandwidth .*MISSED", result.stdout)
    assert len(ElementTree.parse(plot).findall("{*}polyline")) == 2
    assert result.returncode == 1


def test_the_scale_benchmark_runs(model, ceilings):
    result = run_benchmark("scale.py", model, f"--ceilings={ceilings}", "--on_disk=20")
    assert len(re.findall(r"target: .*(met|MISSED)", result.stdout)) == 7, result.stderr
    # Where arithmetic is the limit, ten times the streams are ten times the work.
    assert re.search(r"streams: time .*target: 10\.00x", result.stdout)
    assert result.returncode == ("MISSED" in result.stdout)


def test_the_lifecycle_benchmark_runs(model, tmp_path):
    sizes = ["--num_adapters=12", "--room=6", "--prefix_tokens=200"]
    result = run_benchmark("lifecycle.py", model, f"--adapter_dir={tmp_path}", *sizes)
    assert len(re.findall(r"target: .*(met|MISSED)", result.stdout)) == 4, result.stderr
    assert result.returncode == ("MISSED" in result.stdout)
