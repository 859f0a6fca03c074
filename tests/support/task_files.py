"""The small files that turn any adapter into a folder of sentence-transformers, for API tests."""

import json
from pathlib import Path
from typing import Any

_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
SENTENCE_FILES = {
    "modules.json": [
        {"path": path, "type": f"sentence_transformers.models.{name}"}
        for name, path in _MODULES.items()
    ],
    "sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": False},
    "1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False},
    "2_Normalize/config.json": {},
    "config_sentence_transformers.json": {"prompts": {"query": "Q: "}},
}


def write_files(folder: Path, files: dict[str, Any]) -> Path:
    """Writes each value as JSON, or as it is if it is text. None removes the file."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        if content is not None:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return folder
