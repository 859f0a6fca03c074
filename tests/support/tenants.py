"""Writes --tenants_file, and calls as a tenant. A tenant's key follows from its name."""

import hashlib
import json
from pathlib import Path
from typing import Any

from support.api import pb
from support.server import TIMEOUT_SECONDS, Server


def key_of(name: str) -> str:
    return f"sk-{name}"


def headers_of(name: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key_of(name)}"}


def metadata_of(name: str) -> list[tuple[str, str]]:
    return list(headers_of(name).items())


def entry(*names: str, **fields: Any) -> dict[str, Any]:
    """A tenant's entry, with the key of each name."""
    digests = [hashlib.sha256(key_of(name).encode()).hexdigest() for name in names]
    return {"key_sha256": digests, **fields}


def write_tenants(path: Path, tenants: dict[str, Any]) -> Path:
    """Replaces the file in one step, as a running server needs it."""
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps({"version": 1, "tenants": tenants}))
    return draft.replace(path)


def generate_as(server: Server, name: str, *prompts: Any) -> list[Any]:
    request = pb.GenerateRequest(prompts=prompts)
    answer = server.stub.Generate(request, metadata=metadata_of(name), timeout=TIMEOUT_SECONDS)
    return list(answer.outputs)


def stream_as(server: Server, name: str, *prompts: Any, priority: int = 0) -> Any:
    request = pb.GenerateRequest(prompts=prompts, priority=priority)
    return server.stub.GenerateStream(request, metadata=metadata_of(name), timeout=TIMEOUT_SECONDS)


def stats_as(server: Server, name: str) -> Any:
    request, metadata = pb.GetModelInfoRequest(), metadata_of(name)
    return server.stub.GetModelInfo(request, metadata=metadata, timeout=TIMEOUT_SECONDS).stats
