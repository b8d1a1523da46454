"""Runs the example notebooks, and stores their outputs in them."""

import os
import tempfile
from pathlib import Path

import nbclient
import nbformat

# Progress bars would be stored frame by frame.
os.environ |= {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
for path in sorted(Path(__file__).parents[1].glob("examples/*.ipynb")):
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, timeout=1200, record_timing=False)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            # Notices on stderr name folders of the machine that ran it.
            cell.outputs = [each for each in cell.outputs if each.get("name") != "stderr"]
    nbformat.write(notebook, path)
