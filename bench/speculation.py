"""Measures what speculation gains and loses on real text, and checks the targets.

    ./run build
    ./run exec python bench/speculation.py [TASK...]

Servers with and without speculation take turns at the same requests, and must give the same
answers. No request comes twice, so no draft can repeat an earlier answer to it. A rate is output
tokens per second of wall time, prefill included. Exits with 1 if a target is missed.
"""

import argparse
import itertools
import json
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import grpc
from harness import (
    BUILT,
    GENERATING_EXAMPLES,
    ROOT,
    Samples,
    Target,
    print_targets,
    serve,
    write_adapters,
)

sys.path.append(str(ROOT / "proto"))
pb, services = grpc.protos_and_services("loraplex/v1/inference.proto")

EXAMPLES = ROOT / "examples"
BATCH = 16
# A paragraph with no code or markup in it.
PROSE = r'[A-Z][A-Za-z0-9 ,.;:()"’“”-]{300,700}\.'
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "city": {"type": "string"},
        "question": {"type": "string"},
    },
    "required": ["name", "age", "city", "question"],
    "additionalProperties": False,
}
INTRODUCTIONS = [
    "I am {name}, I am {age} and I live in {city}. {question}",
    "My name is {name}. I'm {age} years old and from {city}. {question}",
    "{name} here, {age}, living in {city}. {question}",
]
NAMES = ["Ada", "Bruno", "Chiara", "Dmitri", "Elif", "Farid", "Greta", "Hiroshi", "Imani", "Jonas"]
CITIES = ["Bern", "Cairo", "Denver", "Lagos", "Lima", "Lyon", "Mumbai", "Osaka", "Perth", "Porto"]
QUESTIONS = [
    "What should I read?",
    "Where can I swim?",
    "How do I save money?",
    "Which sport should I try?",
    "When should I plant tomatoes?",
    "What can I cook tonight?",
    "How do I learn to paint?",
]


def chat(*turns: str, adapter: str = "", **sampling: object) -> Any:
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": next(roles), "content": turn} for turn in turns]
    return pb.Prompt(messages=messages, adapter_id=adapter, sampling={"temperature": 0} | sampling)


def edits(dice: random.Random) -> Iterator[Any]:
    """Paragraphs of Python's language reference, with two letters swapped in three words each."""
    found = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    prose = sorted(text for text in found if re.fullmatch(PROSE, text))
    ask = "Correct the spelling in this text, and change nothing else:\n\n"
    # So small a model needs an example to follow the instruction.
    example = "The trian leaves at noon. It stops at evrey station on the way."
    corrected = "The train leaves at noon. It stops at every station on the way."
    for text in dice.sample(prose, len(prose)):
        words = text.split()
        for place in dice.sample([i for i, word in enumerate(words) if len(word) > 5], 3):
            word = words[place]
            words[place] = word[:2] + word[3] + word[2] + word[4:]
        # The limit keeps a model that rambles on from repeating itself.
        yield chat(ask + example, corrected, ask + " ".join(words), max_tokens=len(words) * 3 // 2)


def forms(dice: random.Random) -> Iterator[Any]:
    people = list(itertools.product(NAMES, CITIES, QUESTIONS))
    for name, city, question in dice.sample(people, len(people)):
        facts = {"name": name, "age": dice.randrange(18, 80), "city": city, "question": question}
        prompt = chat(dice.choice(INTRODUCTIONS).format(**facts), adapter="json", max_tokens=64)
        prompt.constraint.json_schema = json.dumps(SCHEMA)
        yield prompt


def chats(dice: random.Random, adapters: tuple[str, ...], temperature: float) -> Iterator[Any]:
    """The questions of the examples' data. Each comes once for each adapter."""
    files = [EXAMPLES / "data" / f"{name}.jsonl" for name in GENERATING_EXAMPLES]
    lines = [line for file in files for line in file.read_text().splitlines()]
    questions = sorted({json.loads(line)["prompt"] for line in lines})
    pairs = list(itertools.product(questions, adapters))
    for question, adapter in dice.sample(pairs, len(pairs)):
        seed = dice.getrandbits(32)
        yield chat(question, adapter=adapter, max_tokens=64, temperature=temperature, seed=seed)


def standard(dice: random.Random) -> Iterator[Any]:
    for number in itertools.count():
        yield pb.Prompt(
            token_ids=dice.choices(range(32000), k=128),
            adapter_id=f"synthetic-{number % BATCH}",
            sampling={"max_tokens": 64, "temperature": 0, "ignore_eos": True},
        )


@dataclass
class Task:
    prompts: Callable[[random.Random], Iterator[Any]]
    # A round has so many requests, of which `at_once` are open together.
    requests: int
    at_once: int = 1
    # The least ratio to the rate without speculation.
    target: float | None = None
    # Whether it runs on --large_model, and with --model as a draft model too.
    large: bool = False


TASKS = {
    "edit": Task(edits, 2, target=1.8),
    "json": Task(forms, 6, target=1.3),
    "chat": Task(lambda dice: chats(dice, ("", "pirate"), 0.7), 4, target=0.97),
    "chat-16": Task(lambda dice: chats(dice, ("", "pirate", "shout"), 0.7), BATCH, BATCH, 0.97),
    "cpu-16": Task(standard, BATCH, BATCH, 0.97),
    "large-edit": Task(edits, 1, large=True),
    "large-chat": Task(lambda dice: chats(dice, ("",), 0), 1, large=True),
}


def run(stub: Any, prompts: list[Any], at_once: int) -> tuple[list[Any], float, int]:
    """Returns the outputs, and the seconds and steps that they took."""

    def steps() -> int:
        return int(stub.GetModelInfo(pb.GetModelInfoRequest()).stats.steps)

    def ask(prompt: Any) -> Any:
        return stub.Generate(pb.GenerateRequest(prompts=[prompt])).outputs[0]

    before = steps()
    with ThreadPoolExecutor(at_once) as pool:
        began = time.perf_counter()
        outputs = list(pool.map(ask, prompts))
        seconds = time.perf_counter() - began
    return outputs, seconds, steps() - before


def measure(name: str, stubs: dict[str, Any], rounds: int) -> list[Target]:
    """`stubs` has a server for each value of --speculate, with "off" first."""
    task, kinds = TASKS[name], list(stubs)
    prompts = task.prompts(random.Random(name))
    rates: Samples = defaultdict(list)
    tokens_a_step: Samples = defaultdict(list)
    # The first round loads the adapters and compiles the schema, and does not count.
    for number in range(rounds + 1):
        batch = list(itertools.islice(prompts, task.requests))
        if len(batch) < task.requests:
            sys.exit(f"{name} has prompts for only {number - 1} rounds.")
        answers = []
        for kind in kinds if number % 2 else reversed(kinds):
            outputs, seconds, steps = run(stubs[kind], batch, task.at_once)
            answers.append([list(output.token_ids) for output in outputs])
            if number > 0:
                tokens = sum(map(len, answers[-1]))
                rates[kind].append(tokens / seconds)
                tokens_a_step[kind].append(tokens / steps)
        if any(answer != answers[0] for answer in answers):
            sys.exit(f"Speculation changed an answer in {name}.")
        if number == 0 and task.at_once == 1:
            print(f"\n{name}: {batch[0].messages[-1].content!r}\n  -> {outputs[0].text!r}")

    targets: list[Target] = []
    for kind in kinds:
        ratios = [rate / plain for rate, plain in zip(rates[kind], rates["off"], strict=True)]
        ratio = statistics.median(ratios)
        print(
            f"{name:<11}{kind:<6}{statistics.median(rates[kind]):7.1f} tokens/s,",
            f"{statistics.median(tokens_a_step[kind]):5.2f} a step,",
            f"{ratio:.3f} times ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )
        if kind != "off" and task.target:
            targets.append((name, f"{ratio:.2f}x", f"{task.target}x or more", ratio >= task.target))
    return targets


def measure_model(options: argparse.Namespace, adapters: Path, large: bool) -> list[Target]:
    names = [name for name in options.tasks or TASKS if TASKS[name].large == large]
    if not names:
        return []
    sources = {"off": "off", "ngram": "ngram"} | ({"model": options.model} if large else {})
    settings = argparse.Namespace(**vars(options))
    settings.model = options.large_model if large else options.model
    with ExitStack() as stack:
        stubs = {}
        for kind, source in sources.items():
            server = stack.enter_context(serve(settings, adapters, speculate=source))
            stubs[kind] = services.InferenceStub(stack.enter_context(server.channel(grpc)))
        rounds = options.large_rounds if large else options.rounds
        return [target for name in names for target in measure(name, stubs, rounds)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(TASKS)}")
    parser.add_argument("--binary", type=Path, default=BUILT / "loraplex")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--large_model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--kv_cache_bytes", default="256MiB")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--large_rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"unknown tasks: {', '.join(sorted(unknown))}")
    if min(options.rounds, options.large_rounds) < 1:
        parser.error("a measurement needs at least one round")
    with tempfile.TemporaryDirectory() as folder:
        adapters = write_adapters(options, Path(folder), BATCH)
        for example in (EXAMPLES / "adapters").iterdir():
            (adapters / example.name).symlink_to(example)
        targets = [
            *measure_model(options, adapters, False),
            *measure_model(options, adapters, True),
        ]
    return 0 if print_targets(targets) else 1


if __name__ == "__main__":
    sys.exit(main())
