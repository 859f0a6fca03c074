"""A tenant of the soak: its key, its adapters, and the changes that are made to them."""

import random
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
from harness import ROOT

sys.path.append(str(ROOT / "proto"))
pb, services = grpc.protos_and_services("loraplex/v1/inference.proto")
admin, admin_services = grpc.protos_and_services("loraplex/v1/adapters.proto")

Code = grpc.StatusCode
# Reached only when something hangs.
CALL_SECONDS = 300
# An adapter whose weights are cut short. Every tenant may use it.
BROKEN = "broken"
UPLOAD_PIECE_BYTES = 256 << 10


def signed(key_file: Path) -> dict[str, Any]:
    """The keyword arguments of a call that carries this key."""
    metadata = [("authorization", f"Bearer {key_file.read_text()}")]
    return {"metadata": metadata, "timeout": CALL_SECONDS}


def upload_messages(adapter_id: str, folder: Path) -> Iterator[Any]:
    yield admin.UploadAdapterRequest(header={"adapter_id": adapter_id})
    for path in folder.iterdir():
        yield admin.UploadAdapterRequest(file_name=path.name)
        with path.open("rb") as file:
            while data := file.read(UPLOAD_PIECE_BYTES):
                yield admin.UploadAdapterRequest(data=data)
    yield admin.UploadAdapterRequest(last=True)


@dataclass
class Ledger:
    """What has happened to all tenants. What should not have happened goes into `faults`."""

    counts: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    refusal_seconds: list[float] = field(default_factory=list)

    def __str__(self) -> str:
        return ", ".join(f"{name} {count}" for name, count in sorted(self.counts.items()))

    def fault(self, what: str, error: Any) -> None:
        self.faults[f"{what} got {error.code().name}: {error.details()[:200]!r}"] += 1


@dataclass
class ChangingId:
    # The tenant uploads and deletes such an id. Any other is loaded and unloaded by the admin.
    uploaded: bool
    # The folders that it has pointed to; None while unloaded. An entry is added before the change
    # is asked for, and `settled` moves to it once the server has agreed.
    folders: list[str | None] = field(default_factory=lambda: [None])
    settled: int = 0


class Tenant:
    """`digests` has the digest of each folder that is this tenant's and no other's."""

    def __init__(self, name: str, digests: dict[str, str], seed: int) -> None:
        self.name = name
        self.digests = digests
        self.random = random.Random(f"{seed} {name}")
        self.changing = {
            f"{name}-loaded": ChangingId(uploaded=False),
            f"{name}-pushed": ChangingId(uploaded=True),
        }

    @property
    def ids(self) -> list[str]:
        return [*self.digests, *self.changing]

    def entry(self) -> dict[str, Any]:
        """Its part of the tenants file."""
        return {"adapters": [*self.digests, f"{self.name}-*", BROKEN], "upload": [f"{self.name}-*"]}


class Changes:
    """Takes a tenant's changing ids through loads, replacements, failed ones and removals."""

    def __init__(
        self, tenant: Tenant, channel: Any, keys: Path, adapter_dir: Path, ledger: Ledger
    ) -> None:
        self._tenant = tenant
        self._stub = admin_services.AdaptersStub(channel)
        self._as_tenant = signed(keys / f"{tenant.name}.key")
        self._as_admin = signed(keys / "admin.key")
        self._adapter_dir = adapter_dir
        self._ledger = ledger
        self._made = 0

    async def make_one(self) -> None:
        changing = list(self._tenant.changing.items())
        turn, which = divmod(self._made, len(changing))
        self._made += 1
        (name, state), step = changing[which], turn % 5
        if step == 1:
            await self._fail_to_replace(name, state)
            return
        replaces = state.folders[-1] is not None
        folder = None if step == 3 else self._tenant.random.choice(list(self._tenant.digests))
        state.folders.append(folder)
        try:
            await self._point(name, state, folder, replaces)
        except grpc.RpcError as error:
            self._ledger.fault("a change of adapters", error)
            return
        state.settled = len(state.folders) - 1
        if state.uploaded:
            event = "deletes" if folder is None else "uploads"
        else:
            event = "unloads" if folder is None else "replacements" if replaces else "loads"
        self._ledger.counts[event] += 1

    async def _fail_to_replace(self, name: str, state: ChangingId) -> None:
        try:
            await self._point(name, state, BROKEN, replaces=True)
            self._ledger.faults["a broken adapter was accepted"] += 1
        except grpc.RpcError as error:
            if error.code() != Code.INVALID_ARGUMENT:
                self._ledger.fault("a broken replacement", error)

    def _point(self, name: str, state: ChangingId, folder: str | None, replaces: bool) -> Any:
        if state.uploaded and folder:
            messages = upload_messages(name, self._adapter_dir / folder)
            return self._stub.UploadAdapter(messages, **self._as_tenant)
        if state.uploaded:
            request = admin.DeleteAdapterRequest(adapter_id=name)
            return self._stub.DeleteAdapter(request, **self._as_tenant)
        if folder:
            request = admin.LoadAdapterRequest(adapter_id=name, path=folder, replace=replaces)
            return self._stub.LoadAdapter(request, **self._as_admin)
        request = admin.UnloadAdapterRequest(adapter_id=name)
        return self._stub.UnloadAdapter(request, **self._as_admin)
