"""Runs each notebook, and checks the result that its text describes."""

from pathlib import Path

import matplotlib
import nbformat
import pytest
from matplotlib import pyplot

NOTEBOOK_DIRECTORY = Path(__file__).parent.parent / "notebooks"
# Each predicate takes the notebook's global variables.
RESULT_PREDICATES = {
    "inspect_a_run": lambda values: values["audit"].kind.iloc[0] != "ok" and len(values["run"].pruned()) == 49,
    "methods_in_your_loop": lambda values: values["accuracy"]["robust"] > values["accuracy"]["plain"] + 0.05,
    "open_set_scoring": lambda values: values["rates"]["class mean"] < 20,
}


@pytest.mark.parametrize("path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_has_no_stored_outputs_and_gives_expected_result(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    nbformat.validate(notebook := nbformat.read(path, 4))
    namespace = {}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            assert (cell.outputs, cell.execution_count) == ([], None)
            exec(cell.source, namespace)
            for figure_number in pyplot.get_fignums():
                pyplot.figure(figure_number).canvas.draw()
            pyplot.close("all")
    assert RESULT_PREDICATES[path.stem](namespace)
