from pathlib import Path

import nbformat
from nbclient import NotebookClient

from simulated import LOADERS, save, study


def test_the_notebook_draws_its_view(tmp_path, monkeypatch):
    monkeypatch.setenv("LOADERBENCH_RESULTS", str(save(tmp_path, study(LOADERS[:2], repeats=2))))
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks/custom_view.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300, startup_timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert any("image/png" in output.get("data", {}) for output in notebook.cells[-1].outputs)
