"""What the stages of gpu.py share: their figures, and the way to the kit's programs."""

import importlib.util
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from harness import ROOT

PROGRAMS = ROOT / "bin"
# The kit's own Python packages, which go before the host's.
SITE = ROOT / "site"


class Figure(NamedTuple):
    label: str
    # Empty for a line of text, which is printed once and left out of the last table.
    value: str = ""
    # Empty for a figure that is only reported.
    target: str = ""
    met: bool = True


def at_least(label: str, value: float, target: float, form: str = "{:.2f}x") -> Figure:
    return Figure(label, form.format(value), f"{form.format(target)} or more", value >= target)


def at_most(label: str, value: float, target: float, form: str = "{:.2f}x") -> Figure:
    return Figure(label, form.format(value), f"{form.format(target)} at most", value <= target)


def write_launcher(
    script: Path,
    program: Path,
    defaults: Sequence[str] = (),
    overrides: Sequence[str] = (),
    environment: Mapping[str, Path] | None = None,
) -> Path:
    """Writes a script that runs a program on the kit's libraries and this Python's PyTorch.

    Python itself must not load the kit's. The last three arguments are only for `loraplex serve`.
    """
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        sys.exit("This Python has no PyTorch.")
    site = Path(torch.origin).parents[1]
    # Outside a kit, and in an emulated one, programs run on the libraries they were linked to.
    wheels = [site / "torch/lib", *sorted(site.glob("nvidia/*/lib"))]
    folders = [*(wheels if (ROOT / "lib").exists() else []), ROOT / "lib"]
    search = shlex.quote(os.pathsep.join(map(str, folders)))
    exports = "".join(
        f"  export {name}={shlex.quote(str(value))}\n"
        for name, value in (environment or {}).items()
    )
    script.parent.mkdir(exist_ok=True)
    # Another stage may be running the script that this one replaces.
    with tempfile.NamedTemporaryFile("w", dir=script.parent, delete=False) as draft:
        draft.write(
            "#!/bin/sh\n"
            f'export LD_LIBRARY_PATH={search}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"\n'
            'if [ "$1" = serve ]; then\n'
            f'  shift; set -- serve {shlex.join(defaults)} "$@" {shlex.join(overrides)}\n'
            f"{exports}fi\n"
            f'exec {shlex.quote(str(program.absolute()))} "$@"\n'
        )
    os.chmod(draft.name, 0o755)
    os.replace(draft.name, script)
    return script


def logged(*command: str | Path, **environment: str) -> tuple[int, str]:
    """Runs a command, and copies its output to the log as it comes."""
    print("$", *command)
    lines = []
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            print(line, end="")
    return process.returncode, "".join(lines)
