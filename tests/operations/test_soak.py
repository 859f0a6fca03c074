"""The short form of bench/soak.py. It judges answers and outcomes, and no time or memory."""

import json
import re
import subprocess
import sys

from support.api import ROOT
from support.checkpoints import save_byte_tokenizer
from support.server import TIMEOUT_SECONDS, binary

# Slow enough that a Python client can overload it.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": 256,
}


def test_an_overloaded_server_stays_right(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    save_byte_tokenizer(tmp_path)
    sizes = [
        "--minutes=0.08",
        "--threads=1",
        "--queue=8",
        "--kv_cache_bytes=512KiB",
        "--samples=40",
    ]
    paths = [f"--model={tmp_path}", f"--binary={binary()}"]
    result = subprocess.run(
        [
            sys.executable,
            ROOT / "bench" / "soak.py",
            "--random_weights",
            "--untimed",
            *sizes,
            *paths,
        ],
        capture_output=True,
        text=True,
        timeout=5 * TIMEOUT_SECONDS,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"wrong among sampled answers +0 of [1-9]", result.stdout)
    assert re.search(r"preemptions +[1-9]", result.stdout)
    assert re.search(r"RESOURCE_EXHAUSTED +[1-9]", result.stdout)
