import os
import socket
import subprocess
import sys
import time

import nbformat
import pytest
from nbclient import NotebookClient

import quantscope as qs
from quantscope.workflows.lab import TOUR, copy_notebooks
from support import FLOAT, LAYER, ROOT, W4A4, variant


@pytest.fixture
def offline(tmp_path):
    """Settings under which the tour uses the bundled sample, and Jupyter leaves the user's folders alone."""
    folders = ("HF_HUB_CACHE", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    return environment | {"HF_HUB_OFFLINE": "1"} | {name: str(tmp_path / name) for name in folders}


def test_the_tour_runs(tmp_path, offline):
    notebook = nbformat.read(ROOT / "notebooks" / TOUR, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute(env=offline)
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in data for data in shown) == 3
    assert any("application/vnd.jupyter.widget-view+json" in data for data in shown)
    assert (tmp_path / "report.html").is_file()


def test_the_picker_redraws_and_shows_a_damaged_layers_error(tmp_path):
    damaged = "model.layers.1.mlp.up_proj"
    folder = variant(W4A4, tmp_path / "model", lambda stored: stored[f"{damaged}.weight_scale"].fill_(255))
    picker, facts, picture = qs.explore(folder, base=FLOAT).children
    assert picker.value == LAYER and facts.value.startswith("128 × 384")
    assert f"SQNR {qs.weight_error(W4A4, FLOAT)['sqnr_db'][0]:.2f} dB" in facts.value
    first = picture.value
    picker.value = damaged
    assert "is NaN" in facts.value and picture.layout.display == "none"
    picker.value = "model.layers.1.self_attn.k_proj"
    assert facts.value.startswith("64 × 128") and picture.value != first and picture.layout.display is None


def test_an_edited_notebook_is_kept(tmp_path):
    (copy_notebooks(tmp_path) / TOUR).write_text("mine")
    assert (copy_notebooks(tmp_path) / TOUR).read_text() == "mine"


def test_lab_opens_on_the_tour(page, tmp_path, offline):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--IdentityProvider.token=test"]
    options += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    server = subprocess.Popen([sys.executable, "-m", "quantscope", "lab", *options], cwd=tmp_path, env=offline)
    try:
        for _ in range(240):
            with socket.socket() as probe:
                if server.poll() is not None or probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.25)
        page.goto(f"http://127.0.0.1:{port}/?token=test")
        page.get_by_role("heading", name="A tour of quantscope").first.wait_for(timeout=60_000)
        assert (tmp_path / "quantscope-notebooks" / TOUR).is_file()
    finally:
        server.kill()  # a kernel that has started ends with its parent
        server.wait()
