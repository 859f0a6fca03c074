"""Packs all that bench/gpu.py needs, for a GPU host that has PyTorch's wheel and no toolchain.

    ./run exec python tools/gpu_kit.py

Leaves dist/gpu-kit.tar.xz. LibTorch, the CUDA libraries and glibc are the host's. The archive is a
row of pieces that are compressed apart and cached, so only what has changed is packed again.
"""

import argparse
import hashlib
import io
import lzma
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from package import aliases, linked_libraries

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "loraplex", "kit")
LAUNCHES = "//backends/kernels/cuda/testing"
# For each name in the kit: its target, and the same program on the emulation of a GPU.
PROGRAMS = {
    "loraplex": ("//:loraplex", "//:loraplex_emulated"),
    "libkernel_tracer.so": ("//bench/tracer:libkernel_tracer.so", None),
    "kernels_test": ("//backends/kernels:kernels_gpu_test", "//backends/kernels:kernels_test"),
    "executor_test": ("//backends/gpu:executor_gpu_test", "//backends/gpu:executor_test"),
    "launches_test": (f"{LAUNCHES}:device_test", f"{LAUNCHES}:emulated_test"),
    "launches_benchmark": (f"{LAUNCHES}:benchmark", f"{LAUNCHES}:emulated_benchmark_test"),
}
SOURCES = ["bench/*.py", "bench/*/config.json", "proto/*.proto", "pyproject.toml", "tests"]
# The Python tests' client, which such a host may lack. PyPI may lack conda-forge's patch release.
CLIENT_WHEELS = ["grpcio", "grpcio-tools", "protobuf"]
# The presets of xz for pieces that change with every build, and for the others.
FAST, SMALL = 1, 6


class Piece(NamedTuple):
    name: str
    # Changes whenever the piece's files would.
    key: str
    # Writes those files into a kit's folder.
    fill: Callable[[Path], None]
    preset: int = FAST


def digest(files: Iterable[Path]) -> str:
    return " ".join(
        f"{file.name} {hashlib.sha256(file.read_bytes()).hexdigest()}" for file in files
    )


def copy_stripped(source: Path, name: str, kit: Path) -> None:
    target = kit / name
    target.parent.mkdir(parents=True, exist_ok=True)
    strip = f"{platform.machine()}-conda-linux-gnu-strip"
    subprocess.run([strip, "--strip-unneeded", "-o", target, source], check=True)
    target.chmod(0o755)


def sources() -> Piece:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--"]
    listed = subprocess.check_output([*listing, *SOURCES], cwd=ROOT, text=True).split("\0")
    names = sorted({name for name in listed if (ROOT / name).is_file()})

    def fill(kit: Path) -> None:
        for name in names:
            (kit / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, kit / name)

    return Piece("sources", f"{names} {digest(ROOT / name for name in names)}", fill)


def program(name: str, file: Path) -> Piece:
    return Piece(name, digest([file]), partial(copy_stripped, file, f"bin/{name}"))


def libraries(programs: Iterable[Path]) -> list[Piece]:
    """Those of the environment, each with its other names."""
    prefix = Path(os.environ["CONDA_PREFIX"]).resolve()
    linked = {path for file in programs for path in linked_libraries(file).values()}
    files = sorted(file for file in linked if file.is_relative_to(prefix))
    links = {link.name: link.resolve() for link in aliases(files)}

    def fill(file: Path, kit: Path) -> None:
        copy_stripped(file, f"lib/{file.name}", kit)
        for name in [name for name, target in links.items() if target == file]:
            (kit / "lib" / name).symlink_to(file.name)

    return [Piece(file.name, digest([file]), partial(fill, file), SMALL) for file in files]


def wheels(python: str) -> Piece:
    """Unpacked, so that the host has nothing to install. PEFT is the tests' oracle."""
    pinned = [f"{name}=={metadata.version(name).rpartition('.')[0]}.*" for name in CLIENT_WHEELS]
    pinned.append(f"peft=={metadata.version('peft')}")

    def fill(kit: Path) -> None:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        choice = ["--only-binary=:all:", f"--python-version={python}"]
        subprocess.run([*install, *choice, f"--target={kit / 'site'}", *pinned], check=True)

    return Piece("wheels", f"{python} {pinned}", fill, SMALL)


def compressed(piece: Piece) -> bytes:
    """An xz stream of tar entries with no end mark, so that others can follow it."""
    key = hashlib.sha256(f"{piece.key} {digest([Path(__file__)])}".encode()).hexdigest()
    cached = CACHE / piece.name / key
    if cached.exists():
        return cached.read_bytes()
    entries = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=entries, mode="w") as tar:
        piece.fill(Path(folder))
        for path in Path(folder).iterdir():
            tar.add(path, f"gpu-kit/{path.name}")
        content = entries.getvalue()
    filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": piece.preset}]
    packed = lzma.compress(content, filters=filters)
    shutil.rmtree(cached.parent, ignore_errors=True)
    cached.parent.mkdir(parents=True)
    cached.with_suffix(".draft").write_bytes(packed)
    cached.with_suffix(".draft").rename(cached)
    return packed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--python", default="3.12", help="the version on the GPU host")
    parser.add_argument(
        "--without", nargs="+", default=[], choices=list(PROGRAMS)[1:], help="programs to leave out"
    )
    parser.add_argument("--baseline", type=Path, help="an older loraplex, to go in as bin/baseline")
    parser.add_argument(
        "--built", type=Path, help="takes the programs from this bazel-bin, and builds nothing"
    )
    parser.add_argument(
        "--emulated",
        action="store_true",
        help="only a folder, for this host, whose programs emulate the GPU",
    )
    options = parser.parse_args()
    targets = {
        name: target
        for name, both in PROGRAMS.items()
        if (target := both[options.emulated]) and name not in options.without
    }
    if not options.built:
        config = [] if options.emulated else ["--config=cuda"]
        subprocess.run([ROOT / "run", "bazel", "build", *config, *targets.values()], check=True)
    built = options.built or ROOT / "bazel-bin"
    files = {name: built / target.replace(":", "/").lstrip("/") for name, target in targets.items()}
    if options.baseline:
        files["baseline"] = options.baseline
    if missing := [file for file in files.values() if not file.is_file()]:
        parser.error(f"{missing[0]} is missing")
    pieces = [*(program(name, file) for name, file in files.items()), sources()]

    (ROOT / "dist").mkdir(exist_ok=True)
    if options.emulated:
        kit = ROOT / "dist/emulated-kit"
        shutil.rmtree(kit, ignore_errors=True)
        for piece in pieces:
            piece.fill(kit)
        print(kit)
        return
    pieces += [wheels(options.python), *libraries(files.values())]
    archive = ROOT / "dist/gpu-kit.tar.xz"
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        end_mark = lzma.compress(bytes(tarfile.RECORDSIZE))
        archive.write_bytes(b"".join([*pool.map(compressed, pieces), end_mark]))
    print(f"{archive}: {archive.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
