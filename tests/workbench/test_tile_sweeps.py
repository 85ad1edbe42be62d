"""`--inputs`, pairs in the body, lists of shapes, several baselines, and the table."""

import collections

import pytest
import torch
from cell_bodies import ADD, GATHER, MATMUL
from IPython.core.error import UsageError

from workbench.options.parsing import parse

pytestmark = pytest.mark.usefixtures("times")
CALLS = ADD + "x = torch.randn(size, device=device)\ny = add(x, x, block=block)\n"


def test_inputs_come_from_the_pairs_that_the_function_names(notebook):
    body = GATHER + "def inputs(step, device):\n    return {'order': torch.arange(64, device=device) * step % 100}"
    ran = notebook.run("--inputs inputs --ref lambda x, order: x[order] step=3,7 -o kept", body)
    assert notebook.names["kept"].inputs[1][:3].tolist() == [0, 3, 6]
    ran.control("step").value = "7"
    assert notebook.names["kept"].inputs[1][:3].tolist() == [0, 7, 14] and notebook.names["kept"].passed


def test_inputs_in_order_follow_the_seed_and_leave_torchs_alone(notebook):
    def first(line, body):
        notebook.run(f"-o kept --inputs lambda M: (torch.rand(M, *more).to(kind),) * 2 {line}", body)
        return notebook.names["kept"].inputs[0]

    notebook.names.update(more=(), kind=torch.float32)
    state = torch.get_rng_state()
    assert torch.equal(first("M=256", ADD), first("M=256", ADD))
    assert not torch.equal(first("M=256", ADD), first("M=256 --seed 1", ADD))
    assert torch.equal(state, torch.get_rng_state())
    notebook.names.update(more=(64,), kind=torch.float16)
    assert first("M=N=K=64 --target cpu --ref torch.matmul", MATMUL).min() >= 0


def test_inputs_take_a_dtype_and_a_size_as_they_are_typed(notebook):
    ran = notebook.run("--inputs lambda N, dtype: torch.ones(N, dtype=dtype) N=1e3 dtype=float32 --ref torch.add", ADD)
    assert ran.kernel["checks"][0]["shape"] == [1000]


def test_the_body_sees_the_pairs_and_has_controls(notebook):
    notebook.names["size"] = "mine"
    ran = notebook.run("--ref torch.add size=2 * half,512 block=64,128 -o kept", "half = 128\n" + CALLS)
    assert notebook.names["y"].shape == (256,) and ran.kernel["checks"][0]["passed"]
    assert notebook.names["size"] == "mine" and "block" not in notebook.names
    notebook.names["y"] = "later"
    ran.control("size").value = "512"
    assert notebook.names["kept"].outputs[0].shape == (512,) and notebook.names["y"] == "later"
    assert ran.charts["Sweep over size"]["data"][0]["x"] == ["2 * half", "512"]


def test_a_body_that_calls_its_kernel_is_tuned(notebook):
    ran = notebook.run("--tune size=256 block=None,64,128", CALLS)
    assert "left out block=None" in ran.text and "differ" not in ran.text
    assert ran.report["notices"][-1].endswith("%%tile size=256 block=64") and ran.kernel["timing"]


def test_a_program_at_the_top_of_the_body_follows_its_pair(notebook):
    ran = notebook.run("--ref lambda x, order: x[order] rows=100,50", GATHER.replace("(100,)", "(rows,)"))
    ran.control("rows").value = "50"
    assert ran.kernel["checks"][0]["passed"] and "X: int32[50]" in ran.detail["irLines"][0]


def test_a_pair_replaces_no_module_and_none_of_the_bodys_own_names(notebook):
    ran = notebook.run("--ref torch.add T=N=256 --inputs lambda T: torch.ones(T)", ADD)
    assert ran.kernel["checks"][0]["shape"] == [256]
    ran = notebook.run("size=512 block=64", "size = 256\n" + CALLS)
    assert notebook.names["y"].shape == (256,) and "does not use size" in ran.text


Shape = collections.namedtuple("Shape", "name block N")


@pytest.mark.parametrize(
    ("line", "shapes", "captions"),
    [
        ("N,block=*shapes", [(256, 64), (512, 128)], ("(256, 64)", "(512, 128)")),
        ("(N, block)=*shapes", {"small": (256, 64), "large": (512, 128)}, ("small", "large")),
        ("N, block=*shapes", [Shape("small", 64, 256), Shape("large", 128, 512)], ("small", "large")),
        ("m=*shapes N,block=shapes[m]", {1: dict(N=256, block=64), 2: dict(block=128, N=512)}, ("1", "2")),
        ("m=*shapes N=m.N block=m.block", [Shape("small", 64, 256), Shape("large", 128, 512)], ("small", "large")),
    ],
)
def test_a_pair_ranges_over_shapes(notebook, line, shapes, captions):
    notebook.names["shapes"] = shapes
    notebook.run(f"{line} --target cpu --sweep -o kept", ADD)
    kept, label = notebook.names["kept"], parse(line).pairs[0].label
    assert kept.figure(f"Sweep over {label}").data[0].x == captions
    assert [(row["N"], row["block"], str(row[label])) for row in kept.table] == [
        (256, 64, captions[0]),
        (512, 128, captions[1]),
    ]


@pytest.mark.parametrize(
    ("line", "labels"),
    [("a=x, y, b=1", ["a", "b"]), ("a=1 b,c=*s", ["a", "b,c"]), ("--ref f, b=1", ["b"]), ("--tune b, c=s", ["b,c"])]
    + [("--target cpu sm_80, b=1", ["b"]), ("a=x if y else z, b=1", ["a", "b"]), ("a=1, (b, c)=s", ["a", "b,c"])],
)
def test_names_before_a_comma(line, labels):
    assert [pair.label for pair in parse(line).pairs] == labels


@pytest.mark.parametrize(
    ("line", "message"),
    [("N,block=(1, 2, 3)", "2 parts"), ("N,block=[(1, 2)]", "put a * before it"), ("N,block=dict(N=1)", "has no block")]
    + [("N=1 --vs min, max", "--vs once for each"), ("N=1 --tune --sweep", "--tune or --sweep")],
)
def test_mistakes_are_explained(notebook, line, message):
    error = notebook.run(line, ADD, fails=True).error
    assert isinstance(error, UsageError) and message in str(error)


def test_several_baselines_share_a_chart_and_a_table(notebook, times):
    times.append([4e-3] * 5)
    ran = notebook.run("--ref torch.add --vs torch.add --vs lambda a, b: a + b --sweep N=256,512 -o kept", ADD)
    assert "2.00× the speed of torch.add, 4.00× the speed of baseline 2" in ran.text
    ours, first, second = ran.charts["Sweep over N"]["data"]
    assert [each["name"] for each in (ours, first, second)] == ["add", "torch.add", "baseline 2"]
    assert second["y"] == pytest.approx([each / 4 for each in ours["y"]])
    common = {"target": ran.kernel["target"], "passed": True, "seconds": 1e-3, "noisy": False}
    common |= {"torch.add seconds": 2e-3, "baseline 2 seconds": 4e-3}
    assert notebook.names["kept"].table == [{"N": n, **common, "flops": n, "bytes": 12 * n} for n in (256, 512)]


def test_a_sweep_fails_if_any_size_does(notebook):
    body = ADD.replace("T.ceildiv(N, block)", "N // block")
    ran = notebook.run("--ref torch.add --sweep N=200,256 -o kept", body, fails=True)
    assert "failed at N=200: the result is wrong" in ran.text and "is WRONG" in ran.text
    assert [(row["passed"], row["seconds"]) for row in notebook.names["kept"].table] == [(False, None), (True, 1e-3)]
