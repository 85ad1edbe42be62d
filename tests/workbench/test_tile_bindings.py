"""A control runs its cell with the names that the cell knew."""

import gc
import weakref

import pytest
import torch
from cell_bodies import ADD

EARLIER = """
SCALE = 2
def scaled(a): return SCALE * a
def ref(a, b): return scaled(a) + b
class Reference:
    def __call__(self, a, b): return ref(a, b)
references = {"plain": Reference()}
size = 256
"""


@pytest.mark.parametrize("reference", ["ref", "lambda a, b: ref(a, b)", "references['plain']"])
def test_later_cells_change_neither_the_reference_nor_the_kernel(notebook, reference):
    notebook.shell.run_cell(EARLIER)
    ran = notebook.run(f"--ref {reference} N=size block=64,128", ADD.replace("= A[", "= SCALE * A["))
    for block, later in [
        ("128", "ref = torch.sub; size = 512"),
        ("64", "def scaled(a): return -a"),
        ("128", "SCALE = 3"),
    ]:
        notebook.shell.run_cell(later)
        names = dict(notebook.names)
        ran.control("block").value = block
        assert ran.text.startswith(f"add(block={block}, N=256)") and ran.kernel["checks"][0]["passed"]
        assert notebook.names.keys() == names.keys() and all(notebook.names[name] is names[name] for name in names)


@pytest.mark.parametrize("wrapped, value", [(lambda tensor: tensor, "mine"), (lambda tensor: [tensor], "mine[0]")])
def test_a_tensor_that_was_replaced_is_freed_and_named(notebook, wrapped, value):
    notebook.names["mine"] = wrapped(tensor := torch.ones(256))
    ran = notebook.run(f"--ref torch.add A={value} block=64,128", ADD)
    ran.control("block").value = "128"
    assert ran.kernel["checks"][0]["passed"]
    tensor, notebook.names["mine"] = weakref.ref(tensor), wrapped(torch.zeros(256))
    gc.collect()
    ran.control("block").value = "64"
    assert tensor() is None and ran.kernel["error"]["message"].startswith("mine has changed since this cell ran")


def test_a_control_leaves_a_later_cells_result_alone(notebook):
    first = notebook.run("--ref torch.add N=256 block=64,128 -o kept", ADD)
    notebook.run("--ref torch.sub N=256 -o kept", ADD, fails=True)
    notebook.shell.display_pub.shown = first.shown
    first.control("block").value = "128"
    assert notebook.names["kept"].passed is False


def test_blank_lines_above_the_magic_count_in_an_errors_line(notebook):
    error = notebook.shell.run_cell("\n  \n%%tile N=8 \\\n  block=64\n\nx = (").error_in_exec
    assert error.lineno == 6
