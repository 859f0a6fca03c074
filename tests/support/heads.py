"""Adapters that classify and embed, saved by PEFT, and the answers that their trainers saw."""

import copy
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import modeling_layers

from support import family_models, moe_models
from support.api import pb, random_tokens, scored_prompt
from support.checkpoints import randomize_adapter, save_byte_tokenizer, save_checkpoint
from support.dense_models import MODELS
from support.oracle import load_base
from support.parity import LEAST_EFFECT, Case, assert_close, assert_output_matches
from support.server import TIMEOUT_SECONDS, Server, scratch_folder, wait_until

BASES = MODELS | moe_models.FAMILIES | family_models.FAMILIES
END = 256
_CLASSES = {
    "SEQ_CLS": (
        transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        modeling_layers.GenericForSequenceClassification,
    ),
    "TOKEN_CLS": (
        transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
        modeling_layers.GenericForTokenClassification,
    ),
}


def read(content: str | Sequence[int], adapter: str = "", **embedding: Any) -> Any:
    """A Prompt of text or token ids for Classify or Embed."""
    field = "text" if isinstance(content, str) else "token_ids"
    return pb.Prompt(adapter_id=adapter, embedding=embedding or None, **{field: content})


def _classifier_class(config: Any, task: str) -> Any:
    """Where transformers has no class for a family, this makes one as it makes all the others."""
    mapping, generic = _CLASSES[task]
    if type(config) in mapping:
        return mapping[type(config)]
    bare = transformers.MODEL_MAPPING[type(config)]
    parent = next(cls for cls in bare.__mro__ if cls.__name__.endswith("PreTrainedModel"))
    name = parent.__name__.removesuffix("PreTrainedModel") + generic.__name__[len("Generic") :]
    return type(name, (generic, parent), {"__module__": parent.__module__})


def _output(model: Any, tokens: Sequence[int]) -> torch.Tensor:
    """A classifier's logits, or a bare model's last hidden states."""
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False, return_dict=True)[0][0]


@dataclass
class Heads(Case):
    """A checkpoint with adapters for any task. `add` makes one that generates."""

    def add_classifier(
        self,
        name: str,
        labels: int,
        task: str = "SEQ_CLS",
        config: dict[str, Any] | None = None,
        save_config: bool = False,
        **lora: Any,
    ) -> Path:
        """`config` holds what the trainer sets in the model's config, which PEFT does not save."""
        settings = transformers.AutoConfig.from_pretrained(self.model, num_labels=labels)
        settings.update(config or {})
        base = load_base(self.model, model_class=_classifier_class(settings, task), config=settings)
        torch.manual_seed(zlib.crc32(name.encode()))
        with torch.no_grad():
            for weight in base.score.parameters():
                weight.normal_(0, 1 / math.sqrt(base.score.in_features))
        folder = self._adapt(name, base, **{"task_type": task} | lora)
        if save_config:
            base.config.save_pretrained(folder)
        return folder

    def add_embedder(
        self, name: str, model_class: Any = transformers.AutoModel, **lora: Any
    ) -> Path:
        base = load_base(self.model, model_class=model_class)
        torch.manual_seed(zlib.crc32(name.encode()))
        return self._adapt(name, base, **{"task_type": "FEATURE_EXTRACTION"} | lora)

    def _adapt(
        self, name: str, base: Any, stored_dtype: torch.dtype = torch.float32, **lora: Any
    ) -> Path:
        """Saves a random adapter, and checks that its answers depend on more than its head."""
        defaults = {"r": 4, "lora_alpha": 6, "target_modules": self.projections}
        probes = [random_tokens(9, seed) for seed in range(3)]
        model = get_peft_model(base, LoraConfig(**copy.deepcopy(defaults | lora))).eval()
        before = torch.cat([_output(model, tokens) for tokens in probes])
        with torch.no_grad():
            randomize_adapter(model, strength=0.4)
            for key, weight in model.named_parameters():
                if "modules_to_save" in key and ".score." not in key:
                    weight.mul_(torch.empty_like(weight).uniform_(0.5, 1.5))
        after = torch.cat([_output(model, tokens) for tokens in probes])
        assert (after - before).abs().max() > LEAST_EFFECT, name

        folder = self.adapter_dir / name
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.to(stored_dtype)
        model.save_pretrained(str(folder))
        self.oracle.use(name, model.float())
        return folder

    @functools.cached_property
    def projections(self) -> list[str]:
        return family_models.projections_of(self)

    def logits(self, request: Any) -> torch.Tensor:
        """[labels], or [position, labels] for an adapter that classifies tokens."""
        return _output(self.oracle.model(request.adapter_id), request.token_ids)

    def embedding(self, request: Any) -> torch.Tensor:
        """For a request that states its pooling and is not normalized."""
        model = self.oracle.model(request.adapter_id)
        bare = (model.get_base_model() if request.adapter_id else model).base_model
        states = _output(bare, request.token_ids)
        return states.mean(0) if request.embedding.pooling == pb.POOLING_MEAN else states[-1]


def heads_on(base: str, **config: Any) -> Heads:
    """A new case without adapters, whose model has the tokenizer of single bytes."""
    case = Heads(save_checkpoint(scratch_folder(), **BASES[base] | config))
    save_byte_tokenizer(case.model)
    return case


@functools.cache
def every_task_on(base: str, labels: int = 2) -> Heads:
    """A case with the adapters `writer`, `classifier`, `tagger` and `embedder`."""
    case = heads_on(base)
    experts = family_models.parameters_of(case, moe_models.GATE_UP, moe_models.DOWN) or None
    case.add("writer", target_modules=case.projections)
    case.add_classifier("classifier", labels, target_parameters=experts)
    case.add_classifier("tagger", 5, "TOKEN_CLS")
    case.add_embedder("embedder", target_parameters=experts)
    return case


def raw_embeddings(adapters: Sequence[str], length: int) -> list[Any]:
    """Prompts of `length` tokens and more, for each adapter and kind of pooling."""
    pairs = itertools.product(adapters, [pb.POOLING_LAST_TOKEN, pb.POOLING_MEAN])
    return [
        read(random_tokens(length + 3 * i), adapter, pooling=pooling, normalize=False)
        for i, (adapter, pooling) in enumerate(pairs)
    ]


def logits_of(output: Any) -> list[Any]:
    return [list(token.logits) for token in output.tokens] or list(output.logits)


def assert_classified(server: Server, case: Heads, requests: Sequence[Any]) -> list[Any]:
    outputs = server.classify(*requests)
    for request, output in zip(requests, outputs, strict=True):
        assert_close(logits_of(output), case.logits(request), f"logits of {request.adapter_id!r}")
        assert output.usage.prompt_tokens == len(request.token_ids)
    return outputs


def assert_embedded(server: Server, case: Heads, requests: Sequence[Any]) -> None:
    for request, output in zip(requests, server.embed(*requests), strict=True):
        assert_close(output.values, case.embedding(request), f"embedding of {request.adapter_id!r}")
        assert output.usage.prompt_tokens == len(request.token_ids)


def in_one_step(server: Server, request: Any, prompts: int, call: Callable[[], object]) -> Any:
    """Makes `call`, which has `prompts` prompts, while `request` generates, and returns its output.

    Two calls need not meet in the engine, so this repeats both until one step has held them all.
    No earlier step of the server may have had as many sequences.
    """
    outputs = []

    def attempt() -> bool:
        message = pb.GenerateRequest(prompts=[request])
        generation = server.stub.Generate.future(message, timeout=TIMEOUT_SECONDS)
        call()
        outputs[:] = generation.result().outputs
        return server.stats().max_step_sequences > prompts

    assert server.stats().max_step_sequences <= prompts
    wait_until(attempt)
    return outputs[0]


def assert_every_task(server: Server, case: Heads, length: int = 50, generated: int = 40) -> None:
    """Checks each adapter of `every_task_on` and the base, in steps that also generate.

    By default the longer inputs pass LongRoPE's switch, and the generation stays short of it.
    """
    writing = scored_prompt(random_tokens(5), "writer", max_tokens=generated)
    embedded = raw_embeddings(["embedder"], length)
    embedded += [raw_embeddings([""], length)[0], raw_embeddings(["writer"], length)[1]]
    classified = [
        read(random_tokens(count), name)
        for name, counts in [("classifier", [1, 7, length + 16]), ("tagger", [2, length])]
        for count in counts
    ]
    for check, requests in (assert_embedded, embedded), (assert_classified, classified):
        call = functools.partial(check, server, case, requests)
        assert_output_matches(case, writing, in_one_step(server, writing, len(requests), call))
