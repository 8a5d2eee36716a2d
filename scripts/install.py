"""Install this checkout for the Makefile, and print the Python that has it.

It goes into the activated virtual or conda environment if that has torch, and otherwise into `.venv`. An installed
torch or Triton is never replaced: ROCm's builds of them would be lost.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD_INPUTS = [ROOT / "pyproject.toml", ROOT / "setup.py", *sorted(ROOT.glob("kernels/*/cpu/src/*"))]


def ask(python: Path, expression: str) -> str:
    """What an expression gives in another Python, or nothing if it fails."""
    script = f"from importlib import metadata, util; print({expression} or '')"
    if not python.exists():
        return ""
    return subprocess.run([python, "-I", "-c", script], capture_output=True, text=True, check=False).stdout.strip()


def run(*command: object) -> None:
    if subprocess.run([str(word) for word in command], stdout=sys.stderr, check=False).returncode:
        sys.exit(f"This failed: {' '.join(map(str, command))}")


def choose_python() -> Path:
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if (prefix := os.environ.get(variable)) and ask(Path(prefix, "bin/python"), "util.find_spec('torch')"):
            return Path(prefix, "bin/python")
    python = ROOT / ".venv/bin/python"
    if not ask(python, "util.find_spec('pip')"):
        run(sys.executable, "-m", "venv", ROOT / ".venv")
    return python


def install(python: Path, extras: list[str], torch: str) -> None:
    inputs = b"".join(path.read_bytes() for path in BUILD_INPUTS) + repr((str(python), extras)).encode()
    stamp = ROOT / "build" / f"installed-{hashlib.sha256(inputs).hexdigest()[:16]}"
    is_ours = ask(python, "util.find_spec('quantscope').origin").startswith(f"{ROOT}{os.sep}")
    if stamp.exists() and is_ours and any(ROOT.glob("kernels/*/cpu/*.so")):
        return

    print(f"Installing quantscope into {python.parent.parent}", file=sys.stderr)
    if not ask(python, "util.find_spec('pip')"):  # as in an environment that uv made
        run(python, "-m", "ensurepip")
    if not ask(python, "util.find_spec('torch')"):
        run(python, "-m", "pip", "install", torch)
    if not ask(python, "util.find_spec('triton')"):  # asked after torch, which may bring its own
        extras = [*extras, "triton"]
    # Pinned to what is there, so that pip stops rather than replace a torch that it finds too old.
    keep = [f"torch=={version}"] if (version := ask(python, "metadata.version('torch')")) else []
    run(python, "-m", "pip", "install", *keep, "--editable", f"{ROOT}[{','.join(extras)}]" if extras else ROOT)
    stamp.parent.mkdir(exist_ok=True)
    stamp.touch()


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 - this runs before anything has checked the version
        sys.exit("quantscope needs Python 3.11 or newer. Name one, as in: make report PYTHON=python3.12")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*")
    parser.add_argument("--torch", default="torch", help="what to install where there is no torch")
    arguments = parser.parse_args()
    chosen = choose_python()
    install(chosen, arguments.extras, arguments.torch)
    print(chosen)
