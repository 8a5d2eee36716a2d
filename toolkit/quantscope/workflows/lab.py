"""Opening the bundled notebooks in JupyterLab."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from quantscope.errors import QuantscopeError
from quantscope.files import PathLike, as_path, staged

TOUR = "01-tour.ipynb"


def copy_notebooks(folder: PathLike) -> Path:
    """Copy the notebooks that the folder lacks. One that is there may hold edits, and is left alone."""
    package = Path(__file__).parent.parent
    homes = (package / "notebooks", package.parent.parent / "notebooks")  # in a wheel, and in a checkout
    home = next((home for home in homes if (home / TOUR).is_file()), None)
    if home is None:
        raise QuantscopeError(f"The notebooks are missing from {package}. Reinstall quantscope.")
    folder = as_path(folder)
    for notebook in sorted(home.glob("*.ipynb")):
        if not os.path.lexists(folder / notebook.name):
            with staged(folder / notebook.name) as draft:
                shutil.copyfile(notebook, draft)
    return folder


def open_lab(folder: PathLike, options: Sequence[str]) -> None:
    """Become JupyterLab, showing the tour."""
    os.chdir(copy_notebooks(folder))
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", f"--LabApp.default_url=/lab/tree/{TOUR}", *options])
