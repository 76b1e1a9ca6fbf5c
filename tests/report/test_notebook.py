from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

from simulated import LOADERS, save, study


def test_the_notebook_draws_its_view(tmp_path, monkeypatch):
    monkeypatch.setenv("LOADERBENCH_RESULTS", str(save(tmp_path, study(LOADERS[:2], repeats=2))))
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks/custom_view.ipynb", as_version=4)
    patience = dict.fromkeys(["timeout", "startup_timeout", "iopub_timeout"], 300)
    with TemporaryDirectory() as short:  # Jupyter lets its TCP ports go before the kernel takes them
        config = Config({"KernelManager": {"transport": "ipc", "ip": f"{short}/kernel"}})
        NotebookClient(notebook, config=config, resources={"metadata": {"path": tmp_path}}, **patience).execute()
    assert any("image/png" in output.get("data", {}) for output in notebook.cells[-1].outputs)
