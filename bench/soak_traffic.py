"""The soak's calls, each with the outcomes that the API allows it."""

import asyncio
import math
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import grpc
from harness import ROOT

sys.path.append(str(ROOT / "proto"))
pb, services = grpc.protos_and_services("loraplex/v1/inference.proto")
admin, admin_services = grpc.protos_and_services("loraplex/v1/adapters.proto")

Code = grpc.StatusCode
# Reached only when something hangs.
CALL_SECONDS = 300
# An adapter whose weights are cut short.
BROKEN = "broken"


@dataclass
class Answer:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    digest: str = ""

    def add(self, output: Any) -> None:
        self.token_ids += output.token_ids
        self.logprobs += output.logprobs
        self.digest = output.adapter_digest or self.digest


@dataclass
class ChangingId:
    # The folders that it has pointed to; None while unloaded. An entry is added before the change
    # is asked for, and `settled` moves to it once the server has agreed.
    folders: list[str | None] = field(default_factory=lambda: [None])
    settled: int = 0


class Traffic:
    """`digests` has the digest of each folder. What should not have happened goes into `faults`."""

    def __init__(
        self, channel: Any, info: Any, digests: dict[str, str], samples: int, seed: int
    ) -> None:
        self.stub = services.InferenceStub(channel)
        self.random = random.Random(seed)
        self.counts: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.refusal_seconds: list[float] = []
        # Each prompt names the folder that has its answer's digest.
        self.samples: list[tuple[Any, Answer]] = []
        self._max_samples = samples
        self._admin = admin_services.AdaptersStub(channel)
        self._info = info
        self._digests = digests
        self._changing = {f"changing-{index}": ChangingId() for index in range(3)}
        self._changes = 0
        self._prefixes = [self._tokens(40) for _ in range(3)]
        self._usual_seconds = 0.0

    def __str__(self) -> str:
        return ", ".join(f"{name} {count}" for name, count in sorted(self.counts.items()))

    def forget_counts(self) -> None:
        self.counts.clear()
        self.refusal_seconds.clear()
        self.samples.clear()

    async def ordinary(self) -> None:
        self.counts["sent"] += 1
        await self._ask(self._prompt(), streamed=self.random.random() < 0.5)

    async def cancelled(self) -> None:
        """Gives up at any point, from before it is sent to the middle of its answer."""
        prompt = self._prompt()
        if self.random.random() < 0.5:
            await self._ask(prompt, streamed=True, cancel_after_tokens=self.random.randint(1, 6))
            return
        call = asyncio.create_task(self._ask(prompt, streamed=self.random.random() < 0.5))
        await asyncio.wait([call], timeout=self._patience())
        self.counts["cancelled"] += call.cancel()
        await asyncio.wait([call])

    async def late(self) -> None:
        await self._ask(self._prompt(), self.random.random() < 0.5, deadline=self._patience())

    async def bad(self) -> None:
        good: dict[str, Any] = {"token_ids": [1, 2, 3], "sampling": {"max_tokens": 4}}
        mistakes: list[tuple[dict[str, Any], Any]] = [
            ({"token_ids": []}, Code.INVALID_ARGUMENT),
            ({"token_ids": [1, self._info.vocab_size]}, Code.INVALID_ARGUMENT),
            ({"token_ids": [1] * (self._info.max_context_tokens + 1)}, Code.INVALID_ARGUMENT),
            ({"sampling": {"temperature": math.nan}}, Code.INVALID_ARGUMENT),
            ({"sampling": {"max_tokens": -1}}, Code.INVALID_ARGUMENT),
            ({"adapter_id": BROKEN}, Code.INVALID_ARGUMENT),
            ({"adapter_id": f"missing-{self.random.getrandbits(32)}"}, Code.NOT_FOUND),
        ]
        change, expected = self.random.choice(mistakes)
        prompts = [good] * self.random.randint(0, 1) + [good | change]
        try:
            await self.stub.Generate(pb.GenerateRequest(prompts=prompts), timeout=CALL_SECONDS)
            self.faults[f"a request with a bad {next(iter(change))} was answered"] += 1
        except grpc.RpcError as error:
            if error.code() == expected:
                self.counts["bad"] += 1
            elif error.code() != Code.RESOURCE_EXHAUSTED:
                self._fault("a bad request", error)

    async def change_an_adapter(self) -> None:
        """Takes the ids in turn through a load or replacement, a failed one, and an unload."""
        turn, step = divmod(self._changes, 5)
        self._changes += 1
        name, state = list(self._changing.items())[turn % len(self._changing)]
        loaded = state.folders[-1] is not None
        if step == 1:
            await self._fail_to_replace(name)
            return
        folder = None if step == 3 else self.random.choice(list(self._digests))
        state.folders.append(folder)
        try:
            if folder is None:
                request = admin.UnloadAdapterRequest(adapter_id=name)
                await self._admin.UnloadAdapter(request, timeout=CALL_SECONDS)
            else:
                request = admin.LoadAdapterRequest(adapter_id=name, path=folder, replace=loaded)
                await self._admin.LoadAdapter(request, timeout=CALL_SECONDS)
        except grpc.RpcError as error:
            self._fault("a change of adapters", error)
            return
        state.settled = len(state.folders) - 1
        self.counts["unloads" if folder is None else "replacements" if loaded else "loads"] += 1

    async def count_wrong_samples(self, reference: Any) -> int:
        """Asks `reference` for each sampled prompt alone, and compares every bit."""
        wrong = 0
        for prompt, answer in self.samples:
            request = pb.GenerateRequest(prompts=[prompt])
            expected = Answer()
            expected.add((await reference.Generate(request, timeout=CALL_SECONDS)).outputs[0])
            if answer != expected:
                wrong += 1
                print(f"got {answer}\nnot {expected}\nfor {' '.join(str(prompt).split())}")
        return wrong

    async def _fail_to_replace(self, name: str) -> None:
        request = admin.LoadAdapterRequest(adapter_id=name, path=BROKEN, replace=True)
        try:
            await self._admin.LoadAdapter(request, timeout=CALL_SECONDS)
            self.faults["a broken adapter was loaded"] += 1
        except grpc.RpcError as error:
            if error.code() != Code.INVALID_ARGUMENT:
                self._fault("a broken replacement", error)

    def _tokens(self, count: int) -> list[int]:
        return self.random.choices(range(self._info.vocab_size), k=count)

    def _patience(self) -> float:
        return self._usual_seconds * self.random.random() ** 2

    def _prompt(self) -> Any:
        prefix = self.random.choice(self._prefixes) if self.random.random() < 0.3 else []
        prompt = pb.Prompt(
            token_ids=prefix + self._tokens(self.random.randint(1, 64)),
            sampling=pb.Sampling(
                max_tokens=self.random.randint(8, 48),
                temperature=self.random.choice([0, 0.8]),
                top_k=self.random.choice([0, 40]),
                seed=self.random.getrandbits(64),
                ignore_eos=True,
                logprobs=True,
            ),
        )
        folders = list(self._digests)
        draw = self.random.random()
        if draw < 0.55:
            weights = [1 / rank for rank in range(1, len(folders) + 1)]
            (prompt.adapter_id,) = self.random.choices(folders, weights)
        elif draw < 0.8:
            prompt.adapter_id = self.random.choice(list(self._changing))
        elif draw < 0.85:
            for folder in self.random.sample(folders, 2):
                prompt.adapters.add(adapter_id=folder, weight=0.5)
        return prompt

    async def _ask(
        self,
        prompt: Any,
        streamed: bool,
        deadline: float = CALL_SECONDS,
        cancel_after_tokens: float = math.inf,
    ) -> None:
        state = self._changing.get(prompt.adapter_id)
        oldest = state.settled if state else 0

        def possible_folders() -> list[str | None]:
            return state.folders[oldest:] if state else [prompt.adapter_id]

        request, answer, began = pb.GenerateRequest(prompts=[prompt]), Answer(), time.monotonic()
        call = (self.stub.GenerateStream if streamed else self.stub.Generate)(
            request, timeout=deadline
        )
        try:
            if not streamed:
                answer.add((await call).outputs[0])
            while streamed and (message := await call.read()) != grpc.aio.EOF:
                for output in message.outputs:
                    answer.add(output)
                if len(answer.token_ids) >= cancel_after_tokens:
                    self.counts["cancelled"] += 1
                    return
        except grpc.RpcError as error:
            if error.code() == Code.RESOURCE_EXHAUSTED and not answer.token_ids:
                self.counts["refused"] += 1
                self.refusal_seconds.append(time.monotonic() - began)
            elif error.code() == Code.DEADLINE_EXCEEDED and deadline < CALL_SECONDS:
                self.counts["late"] += 1
            elif error.code() == Code.NOT_FOUND and None in possible_folders():
                self.counts["not loaded"] += 1
            else:
                self._fault("a good request", error)
            return
        finally:
            call.cancel()
        self._usual_seconds += (time.monotonic() - began - self._usual_seconds) / 10
        self._accept(prompt, answer, possible_folders())

    def _accept(self, prompt: Any, answer: Answer, folders: list[str | None]) -> None:
        self.counts["answered"] += 1
        if not len(answer.token_ids) == len(answer.logprobs) == prompt.sampling.max_tokens:
            self.faults["an answer had the wrong length"] += 1
        if prompt.adapter_id:
            matches = [name for name in folders if name and self._digests[name] == answer.digest]
            if not matches:
                self.faults["an answer's digest was not its id's at any time in the call"] += 1
                return
            prompt.adapter_id = matches[0]
        # Every answer of the run has the same chance to be kept.
        if len(self.samples) < self._max_samples:
            self.samples.append((prompt, answer))
        elif (place := self.random.randrange(self.counts["answered"])) < self._max_samples:
            self.samples[place] = prompt, answer

    def _fault(self, what: str, error: Any) -> None:
        self.faults[f"{what} got {error.code().name}: {error.details()[:200]!r}"] += 1
