"""The timing stages of bench/gpu.py, on the CPU and at a tiny size."""

import json
import re
import subprocess
import sys

from safetensors.torch import load_file
from support.api import ROOT
from support.server import TIMEOUT_SECONDS, binary

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 256, "num_attention_heads": 8}
WIDTHS = {
    "dense-8b": {"intermediate_size": 128},
    "moe-30b": {"moe_intermediate_size": 32, "num_experts": 8, "head_dim": 16},
}


def tiny(name, folder):
    config = json.loads((ROOT / "bench" / name / "config.json").read_text())
    (folder / name).mkdir()
    (folder / name / "config.json").write_text(json.dumps(config | SIZES | WIDTHS[name]))
    return folder / name


def test_stages_share_a_server_and_outlive_a_failure(tmp_path, monkeypatch):
    dense, moe = (tiny(name, tmp_path) for name in WIDTHS)
    result = subprocess.run(
        [
            *(sys.executable, ROOT / "bench/gpu.py", f"--binary={binary()}"),
            *(f"--dense_model={dense}", f"--moe_model={moe}"),
            *(f"--logs={tmp_path}", f"--scratch={tmp_path}", "--gemm_size=64"),
            *("--concurrency=2", "--prompt_tokens=8", "--output_tokens=4"),
            "--serve_flags=--device=cpu --threads=1 --kv_cache_bytes=4MiB",
            # Longer than the model's context.
            "--long_tokens=200000",
            *("gpu-1", "gpu-64", "high-ranks", "w4a16", "long", "gpu-moe"),
        ],
        capture_output=True,
        text=True,
        timeout=5 * TIMEOUT_SECONDS,
    )
    table = result.stdout.partition("\n\n")[2]
    assert re.findall(r"^(\S+) .*target: ", table, re.MULTILINE) == [
        *["gpu-1"] * 3,
        *["gpu-64", "gpu-64", "high-ranks", "high-ranks", "w4a16", "w4a16", "long", "gpu-moe"],
    ], result.stdout + result.stderr
    assert re.findall(r"^(\S+) .* failed ", table, re.MULTILINE) == ["long"]
    assert result.returncode == 1
    assert (tmp_path / "report.txt").read_text() == result.stdout
    starts = re.findall(r"(\S+): Setup.* started in", (tmp_path / "stages.log").read_text())
    assert starts == ["gpu-1", "w4a16", "long", "gpu-moe"]

    # The floor of the adapters' time, and the MoE's room for them, rest on this count.
    monkeypatch.syspath_prepend(ROOT / "bench")
    from gpu_adapters import Adapters

    written = [
        sum(tensor.nbytes for tensor in load_file(file).values())
        for file in tmp_path.glob("adapters-*/rank16-0/*.safetensors")
    ]
    assert sorted(written) == sorted(Adapters(model, 1, 16).bytes for model in (dense, moe))
