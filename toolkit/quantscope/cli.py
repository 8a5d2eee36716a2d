"""The `quantscope` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import json
import logging
import os
import signal
import sys
import time
import warnings
from pathlib import Path
from typing import Annotated

import typer

from quantscope.errors import QuantscopeError, printable
from quantscope.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
log = logging.getLogger("quantscope")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"quantscope {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Look inside quantized LLM checkpoints."""


@app.command()
def report(
    source: Annotated[
        str | None, typer.Argument(help="A folder, a .safetensors file or a Hub id. [default: SmolLM2-135M-Instruct]")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("report.html"),
    base: Annotated[str | None, typer.Option(help="The float model, for error, perplexity and KL.")] = None,
    scheme: Annotated[str, typer.Option(help="What a float SOURCE is quantized to first.")] = "mxfp4",
    text: Annotated[Path | None, typer.Option(help="A text file to score, in place of the bundled text.")] = None,
) -> None:
    """Write a self-contained HTML report on a checkpoint."""
    log.info("Opening %s", "the example model" if source is None else source)
    from quantscope.workflows import example, reporting

    checkpoint = example.example_model() if source is None else source
    written = reporting.report(checkpoint, output, base=base, scheme=scheme, text=text)
    typer.echo(f"Wrote {printable(str(written))}")


@app.command()
def inspect(
    source: Annotated[str, typer.Argument(help="A folder, a .safetensors file or a Hub id.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say what is in a checkpoint, from its headers: schemes, bits, bytes, and what is left in float."""
    from quantscope.analysis.contents import contents
    from quantscope.checkpoints.checkpoint import open_checkpoint
    from quantscope.views.terminal import format_contents

    found = contents(open_checkpoint(source))
    typer.echo(json.dumps(found, indent=2) if as_json else format_contents(found))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(
    context: typer.Context,
    folder: Annotated[Path, typer.Option(help="Where to copy the notebooks.")] = Path("quantscope-notebooks"),
) -> None:
    """Open the tour notebook in JupyterLab.

    It works on copies, and never overwrites one. Other options, such as --no-browser or --port, go to JupyterLab.
    """
    from quantscope.workflows.lab import open_lab

    open_lab(folder, context.args)


class _Steps(logging.Handler):
    """A line for each step of long work, with the seconds so far."""

    def __init__(self) -> None:
        super().__init__()
        self.start = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        typer.echo(f"[{time.monotonic() - self.start:4.0f} s] {printable(record.getMessage())}", err=True)


def main() -> None:
    """Exit status: 0 fine, 2 it could not run."""
    log.handlers, log.propagate = [_Steps()], False
    log.setLevel(logging.INFO)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that temporary files are removed
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # its warnings would echo a checkpoint's text raw
    try:
        app(prog_name="quantscope")
    except QuantscopeError as error:
        typer.echo(f"error: {printable(' '.join(str(error).splitlines()))}", err=True)
        sys.exit(2)
