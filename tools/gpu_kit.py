"""Packs all that bench/gpu.py needs, for a GPU host that has PyTorch's wheel and no toolchain.

    ./run exec python tools/gpu_kit.py

Leaves the folder dist/gpu-kit and its archive, dist/gpu-kit.tar.xz. LibTorch, the CUDA libraries
and glibc are the host's.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

from package import aliases, linked_libraries

ROOT = Path(__file__).resolve().parents[1]
LAUNCHES = "//backends/kernels/cuda/testing"
# For each name in the kit: its target, and the same program on the emulation of a GPU.
PROGRAMS = {
    "loraplex": ("//:loraplex", "//:loraplex_emulated"),
    "kernels_test": ("//backends/kernels:kernels_gpu_test", "//backends/kernels:kernels_test"),
    "executor_test": ("//backends/gpu:executor_gpu_test", "//backends/gpu:executor_test"),
    "launches_test": (f"{LAUNCHES}:device_test", f"{LAUNCHES}:emulated_test"),
    "launches_benchmark": (f"{LAUNCHES}:benchmark", f"{LAUNCHES}:emulated_benchmark_test"),
}
SOURCES = ["bench/*.py", "bench/*/config.json", "proto/*.proto", "pyproject.toml", "tests"]
# The Python tests' client, which such a host may lack.
WHEELS = ["grpcio", "grpcio-tools", "protobuf"]


def copy_sources(kit: Path) -> None:
    listing = subprocess.check_output(
        ["git", "ls-files", "-z", "--", *SOURCES], cwd=ROOT, text=True
    )
    for name in listing.split("\0")[:-1]:
        (kit / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, kit / name)


def copy_stripped(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    strip = f"{platform.machine()}-conda-linux-gnu-strip"
    subprocess.run([strip, "--strip-unneeded", "-o", target, source], check=True)
    target.chmod(0o755)


def copy_libraries(kit: Path) -> None:
    prefix = Path(os.environ["CONDA_PREFIX"]).resolve()
    programs = (kit / "bin").iterdir()
    linked = {path for program in programs for path in linked_libraries(program).values()}
    libraries = [library for library in linked if library.is_relative_to(prefix)]
    for library in libraries:
        copy_stripped(library, kit / "lib" / library.name)
    for link in aliases(libraries):
        (kit / "lib" / link.name).symlink_to(link.resolve().name)


def download_wheels(kit: Path, python: str) -> None:
    pinned = [f"{name}=={metadata.version(name).rpartition('.')[0]}.*" for name in WHEELS]
    download = [
        "download",
        "--quiet",
        "--no-deps",
        "--only-binary=:all:",
        "--python-version",
        python,
    ]
    subprocess.run(
        [sys.executable, "-m", "pip", *download, "-d", kit / "wheels", *pinned], check=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--python", default="3.12", help="the version on the GPU host")
    parser.add_argument(
        "--emulated",
        action="store_true",
        help="only a folder, for this host, whose programs emulate the GPU",
    )
    options = parser.parse_args()
    targets = {name: both[options.emulated] for name, both in PROGRAMS.items()}
    config = [] if options.emulated else ["--config=cuda"]
    subprocess.run([ROOT / "run", "bazel", "build", *config, *targets.values()], check=True)

    kit = ROOT / "dist" / ("emulated-kit" if options.emulated else "gpu-kit")
    shutil.rmtree(kit, ignore_errors=True)
    copy_sources(kit)
    for name, target in targets.items():
        built = ROOT / "bazel-bin" / target.replace(":", "/").lstrip("/")
        copy_stripped(built, kit / "bin" / name)
    if options.emulated:
        print(kit)
        return
    copy_libraries(kit)
    download_wheels(kit, options.python)
    archive = kit.with_suffix(".tar.xz")
    with tarfile.open(archive, "w:xz", preset=3) as packing:
        packing.add(kit, kit.name)
    print(f"{archive}: {archive.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
