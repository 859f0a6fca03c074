"""Adapters as sentence-transformers saves and loads them."""

import zlib
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tokenizers import processors

from support.checkpoints import randomize_adapter
from support.heads import END, Heads

# The first ends in a letter that merges with a text's first vowel.
PROMPTS = {"query": "Find a match: d", "document": "Passage: "}
_LOADING = {"experts_implementation": "eager", "dtype": torch.float32}


def load_sentence_model(folder: Path) -> Any:
    return SentenceTransformer(str(folder), device="cpu", model_kwargs=dict(_LOADING))


def add_sentence_adapter(
    case: Heads,
    name: str,
    pooling: Any = "lasttoken",
    *,
    normalize: bool = True,
    include_prompt: bool = True,
    template: str | None = None,
    chat_template: str | None = None,
    max_seq_length: int | None = None,
    task_type: str | None = "FEATURE_EXTRACTION",
    **settings: Any,
) -> Path:
    """`template` adds special tokens, as in "$A <|end|>". `settings` are SentenceTransformer's."""
    transformer = Transformer(
        str(case.model),
        model_kwargs=dict(_LOADING),
        processor_kwargs={"pad_token": "<|end|>", "chat_template": chat_template},
        max_seq_length=max_seq_length,
    )
    if template:
        transformer.tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            template, special_tokens=[("<|end|>", END)]
        )
    modules = [transformer, Pooling(transformer.get_embedding_dimension(), pooling, include_prompt)]
    model = SentenceTransformer(
        modules=modules + [Normalize()] * normalize, device="cpu", prompts=dict(PROMPTS), **settings
    )
    model.add_adapter(LoraConfig(task_type=task_type, r=4, target_modules=case.projections))
    torch.manual_seed(zlib.crc32(name.encode()))
    with torch.no_grad():
        randomize_adapter(model, strength=0.4)
    # As training does, this leaves its padding and truncation in tokenizer.json.
    model.preprocess(["a", "a batch"])
    folder = case.adapter_dir / name
    model.save(str(folder), create_model_card=False)
    return folder
