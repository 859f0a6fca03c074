"""The calls of one tenant of the soak, each with the outcomes that the API allows it."""

import asyncio
import json
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
import jsonschema
from soak_tenant import (
    BROKEN,
    CALL_SECONDS,
    Code,
    Ledger,
    Tenant,
    admin,
    admin_services,
    pb,
    services,
    signed,
)


@dataclass
class Answer:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""
    finish_reason: int = 0
    digest: str = ""
    cached_tokens: int = field(default=0, compare=False)

    def add(self, output: Any) -> None:
        self.token_ids += output.token_ids
        self.logprobs += output.logprobs
        self.text += output.text
        self.finish_reason = output.finish_reason or self.finish_reason
        self.digest = output.adapter_digest or self.digest
        self.cached_tokens += output.usage.cached_tokens


class Traffic:
    def __init__(
        self, tenant: Tenant, channel: Any, keys: Path, info: Any, ledger: Ledger, samples: int
    ) -> None:
        self.tenant = tenant
        self.random = tenant.random
        self.answered = 0
        # Each prompt names the folder that has its answer's digest.
        self.samples: list[tuple[Any, Answer]] = []
        self._max_samples = samples
        self._stub = services.InferenceStub(channel)
        self._adapters = admin_services.AdaptersStub(channel)
        self._signed = signed(keys / f"{tenant.name}.key")
        self._info = info
        self._ledger = ledger
        self._counts, self._faults = ledger.counts, ledger.faults
        self._prefixes = [self._tokens(40) for _ in range(3)]
        self._usual_seconds = 0.0
        self._last_answer, self._longest_gap = time.monotonic(), 0.0

    def forget_answers(self) -> None:
        self.answered = 0
        self.samples.clear()
        self._last_answer, self._longest_gap = time.monotonic(), 0.0

    def longest_gap(self) -> float:
        """The most seconds that the tenant has gone without an answer."""
        return max(self._longest_gap, time.monotonic() - self._last_answer)

    async def ordinary(self) -> None:
        self._counts["sent"] += 1
        await self._ask(self._prompt(), streamed=self.random.random() < 0.5)

    async def cancelled(self) -> None:
        """Gives up at any point, from before it is sent to the middle of its answer."""
        prompt = self._prompt()
        if self.random.random() < 0.5:
            await self._ask(prompt, streamed=True, cancel_after_tokens=self.random.randint(1, 6))
            return
        call = asyncio.create_task(self._ask(prompt, streamed=self.random.random() < 0.5))
        await asyncio.wait([call], timeout=self._patience())
        self._counts["cancelled"] += call.cancel()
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
            await self._stub.Generate(pb.GenerateRequest(prompts=prompts), **self._signed)
            self._faults[f"a request with a bad {next(iter(change))} was answered"] += 1
        except grpc.RpcError as error:
            if error.code() == expected:
                self._counts["bad"] += 1
            elif error.code() != Code.RESOURCE_EXHAUSTED:
                self._ledger.fault("a bad request", error)

    async def foreign_adapter(self, other: "Traffic") -> None:
        """Asks for one of the other tenant's adapters, alone or in a mix, and lists its own."""
        theirs = self.random.choice(other.tenant.ids)
        prompt = pb.Prompt(token_ids=[1, 2, 3], sampling={"max_tokens": 1})
        if self.random.random() < 0.5:
            prompt.adapter_id = theirs
        else:
            for name in self.tenant.ids[0], theirs:
                prompt.adapters.add(adapter_id=name)
        try:
            request = admin.ListAdaptersRequest(adapter_id=self.random.choice(["", theirs]))
            for adapter in (await self._adapters.ListAdapters(request, **self._signed)).adapters:
                own_digest = adapter.digest in ["", *self.tenant.digests.values()]
                if adapter.adapter_id not in [*self.tenant.ids, BROKEN] or not own_digest:
                    self._faults["a tenant's list had another's adapter"] += 1
            await self._stub.Generate(pb.GenerateRequest(prompts=[prompt]), **self._signed)
            self._faults["a tenant used another's adapter"] += 1
        except grpc.RpcError as error:
            if error.code() == Code.NOT_FOUND:
                self._counts["others' adapters not found"] += 1
            elif error.code() != Code.RESOURCE_EXHAUSTED:
                self._ledger.fault("a request for another's adapter", error)

    async def foreign_prompt(self, other: "Traffic") -> None:
        """Repeats a prompt that the other tenant has just sent, which must not be in its cache."""
        sampling = {"max_tokens": 1, "ignore_eos": True, "logprobs": True, "temperature": 0}
        prompt = pb.Prompt(token_ids=self._tokens(40), sampling=sampling)
        if await other._ask(prompt, False) and (answer := await self._ask(prompt, False)):
            if answer.cached_tokens:
                self._faults["a tenant hit another's prefix cache"] += 1
            self._counts["others' prompts repeated"] += 1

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

    def _tokens(self, count: int) -> list[int]:
        return self.random.choices(range(self._info.vocab_size), k=count)

    def _patience(self) -> float:
        return self._usual_seconds * self.random.random() ** 2

    def _schema(self) -> str:
        """One of a few hundred, whose answers are short even from a model that knows no JSON."""
        properties = {
            "for": {"enum": [self.tenant.name, None]},
            "n": {"type": "integer", "minimum": 0, "maximum": self.random.randint(1, 100)},
            "ok": {"type": "boolean"},
        }
        return json.dumps(
            {
                "type": "object",
                "properties": properties,
                "required": list(properties),
                "additionalProperties": False,
            }
        )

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
        draw = self.random.random()
        if draw < 0.15:
            # It outgrows the room that it was admitted with, so that some sequence is preempted.
            prompt.sampling.max_tokens = self.random.randint(100, 150)
        elif draw < 0.3:
            prompt.constraint.json_schema = self._schema()
            prompt.sampling.max_tokens, prompt.sampling.ignore_eos = 150, False
        folders = list(self.tenant.digests)
        draw = self.random.random()
        if draw < 0.55:
            weights = [1 / rank for rank in range(1, len(folders) + 1)]
            (prompt.adapter_id,) = self.random.choices(folders, weights)
        elif draw < 0.8:
            prompt.adapter_id = self.random.choice(list(self.tenant.changing))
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
    ) -> Answer | None:
        state = self.tenant.changing.get(prompt.adapter_id)
        oldest = state.settled if state else 0

        def possible_folders() -> list[str | None]:
            return state.folders[oldest:] if state else [prompt.adapter_id]

        request, answer, began = pb.GenerateRequest(prompts=[prompt]), Answer(), time.monotonic()
        call = (self._stub.GenerateStream if streamed else self._stub.Generate)(
            request, **self._signed | {"timeout": deadline}
        )
        try:
            if not streamed:
                answer.add((await call).outputs[0])
            while streamed and (message := await call.read()) != grpc.aio.EOF:
                for output in message.outputs:
                    answer.add(output)
                if len(answer.token_ids) >= cancel_after_tokens:
                    self._counts["cancelled"] += 1
                    return None
        except grpc.RpcError as error:
            if error.code() == Code.RESOURCE_EXHAUSTED and not answer.token_ids:
                self._counts["refused"] += 1
                self._ledger.refusal_seconds.append(time.monotonic() - began)
            elif error.code() == Code.DEADLINE_EXCEEDED and deadline < CALL_SECONDS:
                self._counts["late"] += 1
            elif error.code() == Code.NOT_FOUND and None in possible_folders():
                self._counts["not loaded"] += 1
            else:
                self._ledger.fault("a good request", error)
            return None
        finally:
            call.cancel()
        self._usual_seconds += (time.monotonic() - began - self._usual_seconds) / 10
        self._accept(prompt, answer, possible_folders())
        return answer

    def _accept(self, prompt: Any, answer: Answer, folders: list[str | None]) -> None:
        self._counts["answered"] += 1
        self.answered += 1
        self._longest_gap, self._last_answer = self.longest_gap(), time.monotonic()
        if prompt.HasField("constraint") and answer.finish_reason == pb.FINISH_REASON_STOP:
            self._validate(answer.text, prompt.constraint.json_schema)
        elif not len(answer.token_ids) == len(answer.logprobs) == prompt.sampling.max_tokens:
            self._faults["an answer had the wrong length"] += 1
        if prompt.adapter_id:
            digests = self.tenant.digests
            matches = [name for name in folders if name and digests[name] == answer.digest]
            if not matches:
                self._faults["an answer's digest was not its id's at any time in the call"] += 1
                return
            prompt.adapter_id = matches[0]
        # Every answer to the tenant has the same chance to be kept.
        if len(self.samples) < self._max_samples:
            self.samples.append((prompt, answer))
        elif (place := self.random.randrange(self.answered)) < self._max_samples:
            self.samples[place] = prompt, answer

    def _validate(self, text: str, schema: str) -> None:
        try:
            jsonschema.Draft202012Validator(json.loads(schema)).validate(json.loads(text))
            self._counts["valid under a schema"] += 1
        except (ValueError, jsonschema.ValidationError):
            self._faults[f"an answer broke its schema: {text!r}"] += 1
