"""Ways in which a safetensors file goes bad, each with a word that its error must hold."""

import json
import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support.checkpoints import edit_tensors

# Part of one tensor's name, in checkpoints and in adapters alike.
VICTIM = "layers.1.self_attn.v_proj"
Damage = Callable[[Path], object]


def _bytes(change: Callable[[bytes], bytes]) -> Damage:
    return lambda path: path.write_bytes(change(path.read_bytes()))


def _header(change: Callable[[dict[str, Any]], object]) -> Damage:
    def rewrite(data: bytes) -> bytes:
        end = 8 + struct.unpack_from("<Q", data)[0]
        header = json.loads(data[8:end])
        change(next(entry for name, entry in header.items() if VICTIM in name))
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + data[end:]

    return _bytes(rewrite)


def _last_value(value: float) -> Damage:
    def rewrite(path: Path) -> None:
        with edit_tensors(path) as tensors:
            next(tensor for name, tensor in tensors.items() if VICTIM in name)[-1, -1] = value

    return rewrite


_LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"0" * 64)

DAMAGE: dict[str, tuple[Damage, str]] = {
    "missing": (Path.unlink, ".safetensors"),
    "empty": (_bytes(lambda data: b""), ".safetensors"),
    "cut_in_header": (_bytes(lambda data: data[:100]), "header"),
    "cut_in_data": (_bytes(lambda data: data[:-10]), "truncated"),
    "trailing_bytes": (_bytes(lambda data: data + b"more"), ".safetensors"),
    "huge_header": (_bytes(lambda data: struct.pack("<Q", 2**64 - 1) + data[8:]), "header"),
    "header_not_json": (_bytes(lambda data: data[:9] + b"\xff" + data[10:]), "header"),
    "lying_shape": (_header(lambda entry: entry.update(shape=[3, 3])), VICTIM),
    "overflowing_shape": (_header(lambda entry: entry.update(shape=[2**62, 2**62])), VICTIM),
    "negative_shape": (_header(lambda e: e.update(shape=[-n for n in e["shape"]])), VICTIM),
    "lying_offsets": (
        _header(lambda e: e.update(data_offsets=[n + 2**40 for n in e["data_offsets"]])),
        ".safetensors",
    ),
    "integers": (_header(lambda entry: entry.update(dtype="I32")), VICTIM),
    "lfs_pointer": (_bytes(lambda data: _LFS_POINTER), "LFS"),
    "nan": (_last_value(math.nan), VICTIM),
    "infinity": (_last_value(-math.inf), VICTIM),
}
