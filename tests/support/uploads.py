"""Uploads and deletes adapters on both fronts, and gives a server a disk that can be filled."""

import queue
import resource
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from support.api import adapters_pb, adapters_services
from support.server import TIMEOUT_SECONDS, Server, scratch_folder

Request = adapters_pb.UploadAdapterRequest
# A folder, or the content of each file by its name.
Files = Path | Mapping[str, bytes]
PIECE_BYTES = 16 << 10


def files_of(files: Files) -> dict[str, bytes]:
    if not isinstance(files, Path):
        return dict(files)
    paths = sorted(path for path in files.rglob("*") if path.is_file())
    return {str(path.relative_to(files)): path.read_bytes() for path in paths}


def messages_of(adapter: str, files: Files, **condition: Any) -> list[Any]:
    """`condition` has the fields of UploadCondition."""
    messages = [Request(header={"adapter_id": adapter, "condition": condition})]
    for name, content in files_of(files).items():
        messages.append(Request(file_name=name))
        starts = range(0, len(content), PIECE_BYTES)
        messages += [Request(data=content[at : at + PIECE_BYTES]) for at in starts]
    return [*messages, Request(last=True)]


def _options(key: str) -> dict[str, Any]:
    metadata = [("authorization", f"Bearer {key}")] if key else []
    return {"metadata": metadata, "timeout": TIMEOUT_SECONDS}


def send(server: Server, messages: Iterable[Any], key: str = "") -> Any:
    """Starts an UploadAdapter call, and returns its future."""
    stub = adapters_services.AdaptersStub(server.channel)
    return stub.UploadAdapter.future(iter(messages), **_options(key))


def push(server: Server, adapter: str, files: Files, key: str = "", **condition: Any) -> Any:
    return send(server, messages_of(adapter, files, **condition), key).result().adapter


def delete(server: Server, adapter: str, key: str = "", **condition: Any) -> None:
    request = adapters_pb.DeleteAdapterRequest(adapter_id=adapter, condition=condition)
    adapters_services.AdaptersStub(server.channel).DeleteAdapter(request, **_options(key))


class PausedPush:
    """An upload that sends all but its last `held_back` messages, and those on `finish()`."""

    def __init__(self, server: Server, messages: list[Any], key: str = "", held_back: int = 1):
        self._rest = messages[-held_back:]
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for message in messages[:-held_back]:
            self._queue.put(message)
        self.call = send(server, iter(self._queue.get, None), key)
        self.call.add_done_callback(lambda _: self._queue.put(None))

    def finish(self) -> Any:
        """Returns the call's future."""
        for message in self._rest:
            self._queue.put(message)
        return self.call


def path_of(adapter: str) -> str:
    # A client would resolve dots and slashes itself.
    return "/v1/adapters/" + quote(adapter, safe="").replace(".", "%2E")


def put(client: httpx.Client, adapter: str, files: Files, **options: Any) -> httpx.Response:
    parts = [("file", item) for item in files_of(files).items()]
    return client.put(path_of(adapter), files=parts, **options)


def versions_in(upload_dir: Path) -> set[str]:
    return {path.name for path in (upload_dir / "versions").iterdir()}


def bytes_in(folder: Path) -> int:
    """The size of the files below a folder that a server may be changing."""
    while True:
        with suppress(FileNotFoundError):
            return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


class SmallDisk:
    """A folder on a tmpfs of its own. Where mounting is refused, RLIMIT_FSIZE stands in for it."""

    def __init__(self, size: str) -> None:
        self.folder = scratch_folder()
        # The mount is private to this process, so it cannot outlast the test.
        script = 'mount -t tmpfs -o size="$1" none "$2" && echo mounted && exec cat'
        self._holder = subprocess.Popen(
            ["sh", "-c", f"exec unshare -rm sh -c '{script}' sh \"$@\"", "sh", size, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self.is_tmpfs = self._holder.stdout.readline() == b"mounted\n"
        if self.is_tmpfs:
            self.folder = Path(f"/proc/{self._holder.pid}/root{self.folder}")

    def __enter__(self) -> "SmallDisk":
        return self

    def __exit__(self, *_: object) -> None:
        self._holder.communicate()

    @contextmanager
    def full(self, server: Server, spare_bytes: int) -> Iterator[None]:
        """Leaves `server` room for only `spare_bytes` throughout the block."""
        pid, filler = server.process.popen.pid, self.folder / "filler"
        before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        if self.is_tmpfs:
            with filler.open("wb", buffering=0) as file:
                with suppress(OSError):
                    while True:
                        file.write(bytes(1 << 20))
                file.truncate(file.tell() - spare_bytes)
        else:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (spare_bytes, before[1]))
        try:
            yield
        finally:
            filler.unlink(missing_ok=True)
            resource.prlimit(pid, resource.RLIMIT_FSIZE, before)
