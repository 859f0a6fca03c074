"""Packs a built binary, and all that it loads but glibc and the GPU driver, into one archive.

bin/loraplex finds lib/ and ssl/ relative to itself, so the archive works wherever it is unpacked.
"""

import argparse
import json
import mmap
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path

# What the host provides.
GLIBC = re.compile(r"(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|util))\.so\.\d+")
GPU_DRIVER = re.compile(r"lib(cuda|nvidia-.*)\.so.*")

# What a library opens at run time, which no ELF header says. MKL picks its kernels by the CPU.
OPENED_BY = {
    "libmkl_core.so*": [
        "libmkl_def.so*",
        "libmkl_mc3.so*",
        "libmkl_avx*.so*",
        "libmkl_vml_*.so*",
    ],
    "libtorch_cuda.so": ["libcaffe2_nvrtc.so", "libnvrtc.so*", "libnvrtc-builtins.so*"],
    "libcudnn.so*": ["libcudnn_*.so*"],
}
COMPILED_IN = ["cpp-httplib", "libopentelemetry-cpp-headers", "nlohmann_json"]
AUTHORITIES = "ssl/cacert.pem"

# OpenSSL, libcurl and Kerberos read settings, authorities and plug-ins from folders fixed when they
# were installed. On another host anyone might own those, so they are moved to one that root owns.
FIXED_PREFIX = b"/opt/loraplex"


class PackageError(Exception):
    pass


@dataclass(frozen=True)
class Origin:
    """A conda package or a wheel."""

    name: str
    version: str
    license: str
    # Each text, and its name in the archive.
    license_files: tuple[tuple[Path, str], ...]


class Environment:
    """Says which package installed a file, and where the file goes in the archive."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        records = [json.loads(path.read_text()) for path in (prefix / "conda-meta").glob("*.json")]
        self._records = {record["name"]: record for record in records}
        self._owners = {file: record["name"] for record in records for file in record["files"]}

    def conda_package(self, name: str) -> Origin:
        record = self._records[name]
        folder = Path(record["extracted_package_dir"]) / "info" / "licenses"
        texts = [(path, str(path.relative_to(folder))) for path in sorted(folder.rglob("*"))]
        texts += [
            (self.prefix / file, Path(file).name)
            for file in record["files"]
            if file.startswith("share/licenses/")
        ]
        texts = [(path, file) for path, file in texts if path.is_file()]
        if not texts:
            raise PackageError(
                f"the licence of {name} is no longer in {folder}; "
                f"delete {self.prefix} to have it installed again"
            )
        return Origin(name, record["version"], record["license"], tuple(texts))

    def locate(self, file: Path) -> tuple[Origin, Path]:
        """Wheels keep their layout under lib/, since their libraries find each other by it."""
        if file.is_relative_to(self.prefix.resolve()):
            relative = file.relative_to(self.prefix.resolve())
            if name := self._owners.get(str(relative)):
                return self.conda_package(name), relative
        for site in file.parents:
            for wheel in map(metadata.PathDistribution, site.glob("*.dist-info")):
                relative = file.relative_to(site)
                if f"\n{relative}," in f"\n{wheel.read_text('RECORD')}":
                    return wheel_origin(wheel), "lib" / relative
        raise PackageError(f"{file} comes from no conda package or wheel")


def wheel_origin(wheel: metadata.Distribution) -> Origin:
    texts = [
        (Path(str(file.locate())), "/".join(file.parts[1:]).removeprefix("licenses/"))
        for file in wheel.files or []
        if re.match(r"(?i)licen[cs]e|notice", file.name) and file.suffix in ("", ".txt", ".md")
    ]
    if not texts:
        raise PackageError(f"the wheel {wheel.name} holds no licence")
    terms = wheel.metadata.get("License-Expression") or wheel.metadata.get("License") or "see text"
    return Origin(wheel.name, wheel.version, terms.splitlines()[0], tuple(texts))


def xgrammar_origin() -> Origin:
    """It is compiled in, from the folder that ./run has unpacked."""
    folder = Path(os.environ["LORAPLEX_XGRAMMAR"])
    # picojson's terms are at the top of its one header.
    files = ["LICENSE", "NOTICE", "3rdparty/dlpack/LICENSE", "3rdparty/picojson/picojson.h"]
    version = metadata.PathDistribution(folder).version
    return Origin("xgrammar", version, "Apache-2.0", tuple((folder / f, f) for f in files))


def linked_libraries(file: Path) -> dict[str, Path]:
    """Asks the loader itself, so that the archive holds the very files that the build runs with."""
    listing = subprocess.check_output(["ldd", file], env={"PATH": os.defpath}, text=True)
    found = {}
    for name, path in re.findall(r"^\t(\S+) => (.+?)(?: \(0x\w+\))?$", listing, re.MULTILINE):
        if GLIBC.fullmatch(Path(name).name) or GPU_DRIVER.fullmatch(name):
            continue
        if path == "not found":
            raise PackageError(f"{file} needs {name}, which is not found")
        found[name] = Path(path).resolve()
    return found


def loaded_libraries(binary: Path) -> list[Path]:
    linked = linked_libraries(binary)
    folders = {library.parent for library in linked.values()}
    opened = {
        path.resolve()
        for opener, patterns in OPENED_BY.items()
        if any(fnmatch(name, opener) for name in linked)
        for pattern in patterns
        for folder in folders
        for path in folder.glob(pattern)
    }
    for library in sorted(opened):
        # A name that is loaded by then is not looked up again.
        linked = linked_libraries(library) | linked
    return sorted(opened.union(linked.values()))


def aliases(libraries: Iterable[Path]) -> list[Path]:
    """The links to these files. The loader lists only one name for each, and may need several."""
    files = set(libraries)
    return sorted(
        link
        for folder in {file.parent for file in files}
        for link in folder.glob("*.so*")
        if link.is_symlink() and link.resolve() in files
    )


def without_prefix(file: Path, prefix: bytes, scratch: Path) -> Path:
    """`file`, or a copy in which each C string has FIXED_PREFIX for `prefix`, and more NULs."""
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as content:
        if content.find(prefix) < 0:
            return file
    if len(prefix) < len(FIXED_PREFIX):
        raise PackageError(f"the environment's path must be at least as long as {FIXED_PREFIX!r}")
    patched = re.sub(
        re.escape(prefix) + rb"[^\0]*",
        lambda text: text[0].replace(prefix, FIXED_PREFIX).ljust(len(text[0]), b"\0"),
        file.read_bytes(),
    )
    copy = Path(tempfile.mkdtemp(dir=scratch), file.name)
    copy.write_bytes(patched)
    return copy


def relocated_binary(binary: Path, folders: Iterable[Path], scratch: Path) -> Path:
    copy = Path(shutil.copyfile(binary, scratch / "loraplex"))
    search_path = ":".join(f"$ORIGIN/../{folder}" for folder in sorted(set(folders)))
    # RPATH, unlike RUNPATH, also serves the libraries, and LD_LIBRARY_PATH does not override it.
    subprocess.run(["patchelf", "--force-rpath", "--set-rpath", search_path, copy], check=True)
    return copy


def license_index(origins: Iterable[Origin]) -> str:
    rows = [f"{origin.name:28} {origin.version:16} {origin.license}\n" for origin in origins]
    return (
        "This archive holds files of these conda-forge and PyPI packages. Their terms are\n"
        "in the folders beside this file.\n\n" + "".join(sorted(rows))
    )


def archive_contents(
    binary: Path, environment: Environment, scratch: Path
) -> dict[str, Path | str]:
    """For each name in the archive, a file to copy or the target of a link."""
    prefix = os.fsencode(environment.prefix)
    origins = {environment.conda_package(name) for name in [*COMPILED_IN, "ca-certificates"]}
    origins.add(xgrammar_origin())
    contents: dict[str, Path | str] = {AUTHORITIES: environment.prefix / AUTHORITIES}
    places = {}
    for library in loaded_libraries(binary):
        origin, places[library] = environment.locate(library)
        origins.add(origin)
        contents[str(places[library])] = without_prefix(library, prefix, scratch)
    for link in aliases(places):
        place = places[link.resolve()]
        contents[str(place.with_name(link.name))] = place.name

    moved = relocated_binary(binary, (place.parent for place in places.values()), scratch)
    contents["bin/loraplex"] = without_prefix(moved, prefix, scratch)

    for origin in origins:
        contents |= {f"licenses/{origin.name}/{name}": text for text, name in origin.license_files}
    (scratch / "index").write_text(license_index(origins))
    contents["licenses/README"] = scratch / "index"
    return contents


def write_archive(contents: dict[str, Path | str], path: Path, level: int) -> None:
    """Owners, modes and times are fixed, so that any user may run it whoever packed it."""
    folders = {str(folder) for name in contents for folder in Path(name).parents[:-1]}
    with tarfile.open(path, "w:gz", compresslevel=level) as archive:
        archive.copybufsize = 1 << 20  # type: ignore[attr-defined]
        for name in sorted(folders | set(contents)):
            entry, source = tarfile.TarInfo(name), contents.get(name)
            entry.mode, entry.mtime = 0o755, 946684800
            if isinstance(source, Path):
                entry.size = source.stat().st_size
                entry.mode = 0o755 if name.startswith(("bin/", "lib/")) else 0o644
                with source.open("rb") as stream:
                    archive.addfile(entry, stream)
            else:
                entry.type = tarfile.SYMTYPE if source else tarfile.DIRTYPE
                entry.linkname = source or ""
                archive.addfile(entry)


def package(binary: Path, folder: Path, level: int) -> Path:
    environment = Environment(Path(os.environ["CONDA_PREFIX"]))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".packing-", dir=folder) as name:
        scratch = Path(name)
        contents = archive_contents(binary, environment, scratch)
        device = "cuda" if any(fnmatch(file, "*/libcudart.so*") for file in contents) else "cpu"
        draft = scratch / f"loraplex-{device}-{platform.machine()}.tar.gz"
        write_archive(contents, draft, level)
        return draft.replace(folder / draft.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("folder", type=Path, help="where the archive goes")
    parser.add_argument("--level", type=int, default=1, choices=range(10), help="gzip's")
    arguments = parser.parse_args()
    try:
        print(package(arguments.binary.resolve(), arguments.folder, arguments.level))
    except (PackageError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot package: {error}")


if __name__ == "__main__":
    main()
