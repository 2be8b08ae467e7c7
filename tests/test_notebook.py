"""The tour runs in a real kernel, and each of its cells shows one table or one figure."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]


def read_tour():
    tour = nbformat.read(ROOT / "docs" / "tour.ipynb", as_version=4)
    return tour, [cell for cell in tour.cells if cell.cell_type == "code"]


def test_the_tour_is_stored_without_outputs():
    _, cells = read_tour()
    assert not any(cell.outputs or cell.execution_count for cell in cells)


def test_the_tour_runs(monkeypatch, tmp_path):
    monkeypatch.delenv("MPLBACKEND")  # so that figures are drawn inline
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))  # and with nobody's own settings
    tour, cells = read_tour()
    NotebookClient(tour, timeout=600).execute(cwd=ROOT)
    for cell in cells:
        # Compiling can take long enough for a progress bar, so other text is let through.
        assert "Warning" not in "".join(output.get("text", "") for output in cell.outputs)
        (shown,) = (output.data for output in cell.outputs if "data" in output)
        if cell.source.startswith("plots."):
            assert "image/png" in shown, cell.source
        else:
            assert "<table" in shown["text/html"], cell.source
