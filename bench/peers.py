"""Other servers, which compare.py drives with `loraplex bench`. Their builds are the user's."""

import argparse
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from harness import flags, output_of

# Output tokens a second, for so many requests at once over so many adapters.
Contender = Callable[[int, int], float]


class PeerServer:
    """It is stopped whenever it is not measured, since some spin while idle."""

    def __init__(self, options: argparse.Namespace, group: int, url: str) -> None:
        self._options, self._group, self._url = options, group, url
        os.killpg(group, signal.SIGSTOP)

    def rate(self, **settings: object) -> float:
        options = self._options
        arguments = flags(
            url=self._url,
            prompt_tokens=options.prompt_tokens,
            output_tokens=options.output_tokens,
            repeats=1,
            **settings,
        )
        os.killpg(self._group, signal.SIGCONT)
        report = json.loads(output_of(options.binary, "bench", "--json", *arguments))
        os.killpg(self._group, signal.SIGSTOP)
        return float(report["output_tokens_per_second"]["p50"])


@contextmanager
def peer_server(
    options: argparse.Namespace, *command: str | Path, **environment: str
) -> Iterator[PeerServer]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        tempfile.TemporaryDirectory() as folder,
        (log := Path(folder, "log")).open("w") as sink,
        subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            stdout=sink,
            stderr=sink,
            cwd=folder,
            env=os.environ | environment,
            start_new_session=True,
        ) as process,
    ):
        try:
            while process.poll() is None:
                with suppress(OSError), direct.open(f"{url}/health", timeout=10):
                    break
                time.sleep(0.5)
            else:
                sys.exit(f"{command[0]} did not start:\n{log.read_text()}")
            yield PeerServer(options, process.pid, url)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def ik_llama(
    stack: ExitStack, options: argparse.Namespace, model: Path, adapters: Sequence[Path]
) -> Contender:
    """Its adapters apply to the whole server, so only the requests for one can share a batch.

    The same adapter stands in for each in turn, which spares it the time of switching.
    """
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def convert(script: str, name: str, *source: str | Path) -> Path:
        to = ["--outtype=f16", f"--outfile={folder / name}"]
        output_of(sys.executable, options.ik_llama / script, *source, *to)
        return folder / name

    base = convert("convert_hf_to_gguf.py", "base.gguf", model)
    lora = convert("convert_lora_to_gguf.py", "lora.gguf", adapters[0], "--base", model)

    # It attends over the tokens of idle slots too, so each size of batch gets a server of its own.
    @functools.cache
    def server(slots: int, adapted: bool) -> PeerServer:
        context = slots * (options.prompt_tokens + options.output_tokens + 64)
        command = [
            *(options.ik_llama / "build/bin/llama-server", "-m", base),
            *f"-t {options.threads} -np {slots} -c {context} -cram 0 -ctx-ckpt 0 -rtr".split(),
            # It drops an adapter under flash attention, and in its fused projections.
            *(["--lora", lora, "-no-fa", "-no-fug"] if adapted else ["-mqkv"]),
        ]
        return stack.enter_context(peer_server(options, *command))

    def rate(requests: int, count: int) -> float:
        slots = requests // max(1, count)
        return server(slots, count > 0).rate(concurrency=slots, requests=requests)

    return rate


def vllm(
    stack: ExitStack, options: argparse.Namespace, model: Path, adapters: Sequence[Path]
) -> Contender:
    """One server without LoRA, and one with a slot for each adapter."""
    command = [
        *(options.vllm, "serve", model, "--served-model-name=base"),
        f"--dtype={options.vllm_dtype}",
        f"--max-model-len={options.prompt_tokens + options.output_tokens + 64}",
        f"--max-num-seqs={options.concurrency}",
    ]
    lora = [
        *("--enable-lora", f"--max-loras={len(adapters)}", "--lora-modules"),
        *(f"{folder.name}={folder}" for folder in adapters),
    ]
    cpus = sorted(os.sched_getaffinity(0))[: options.threads]
    environment = {
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cpus)),
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    base, adapted = (
        stack.enter_context(peer_server(options, *command, *more, **environment))
        for more in ([], lora)
    )

    def rate(requests: int, count: int) -> float:
        server = adapted if count else base
        return server.rate(model="base", concurrency=requests, num_adapters=count)

    return rate
