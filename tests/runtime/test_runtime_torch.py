"""What autograd learns from a call, and that a warm call refuses what a first one does."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import TileError


@T.prim_func
def double(A: T.Tensor((4,)), C: T.Tensor((4,))):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(4):
            C[i] = 2 * A[i]


@T.prim_func
def double_at(a: T.ptr, c: T.ptr):
    with T.Kernel(1, threads=32):
        A, C = T.make_tensor(a + 0, (4,), "float32"), T.make_tensor(c + 0, (4,), "float32")
        for i in T.Parallel(4):
            C[i] = 2 * A[i]


@T.prim_func
def double_by_lanes(A: T.Tensor((4,)), C: T.Tensor((4,))):
    with T.Kernel(1, threads=32):
        lane = T.get_thread_binding()
        value = T.shfl_xor(A[(lane ^ 1) % 4], 1)
        if lane < 4:
            C[lane] = 2 * value


@tilelang.jit(target="cpu")
def double_now(A, C):
    A: T.Tensor((4,))
    C: T.Tensor((4,))
    with T.Kernel(1):
        for i in T.Parallel(4):
            C[i] = 2 * A[i]


def build(func=double, **options):
    return tilelang.compile(func, target="cpu", **options)


PATHS = {
    "call": build,
    "jit": lambda: double_now,
    "pointers": lambda: build(double_at),
    "call in the simulator": lambda: build(double_by_lanes),
    "simulate": lambda: build().simulate,
    "bound": lambda: lambda *args: build().run(build().bind(*args)),
    "stored": lambda: tilelang.Executable(tilelang.Program.from_bytes(build().program().to_bytes())),
}


@pytest.mark.parametrize("path", PATHS)
def test_autograd_sees_what_is_written_and_nothing_else(path):
    run = PATHS[path]()
    for _ in range(2):
        w, a, c = torch.ones(4, requires_grad=True), torch.full((4,), 3.0), torch.ones(8)
        of_input, of_written = (w * a).sum(), (w * c[:4]).sum()
        run(a, c[:4])
        assert c.tolist() == [6] * 4 + [1] * 4
        assert torch.equal(torch.autograd.grad(of_input, w)[0], a)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            of_written.backward()
    with torch.inference_mode():
        c = torch.ones(4)
        run(a, c)
    run(c, c)
    assert c.tolist() == [12] * 4


@pytest.mark.parametrize("part", [lambda y: y[:4], lambda y: y.chunk(2)[0]])
def test_no_gradient_passes_through_overwritten_values(part):
    x = torch.ones(8, requires_grad=True)
    for _ in range(2):
        y = x + 1
        earlier, written = y.sum(), part(y)
        build()(torch.ones(4), written)
        assert torch.autograd.grad(earlier, x)[0].tolist() == [1] * 8
        with pytest.raises((TileError, RuntimeError), match="in ?place"):
            written.sum().backward()


def test_a_gradient_that_reaches_overwritten_values_names_the_call():
    y = torch.ones(4, requires_grad=True) + 1
    build()(torch.ones(4), y)
    with pytest.raises(TileError, match="wrote in place") as caught:
        y.sum().backward()
    assert caught.value.filename == __file__ and "build()(torch.ones(4), y)" in str(caught.value)


def test_a_parameter_can_be_updated():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    build()(torch.ones(4), weight.view(4))
    weight.square().sum().backward()
    assert weight.grad.tolist() == [[4, 4], [4, 4]]


def test_an_address_that_is_only_read_changes_no_version():
    @T.prim_func
    def main(A: T.Tensor((4,)), C: T.Tensor((4,))):
        with T.Kernel(1, threads=1, prelude="__device__ void f(float* a, float* c) { *c = *a; }"):
            T.call_extern("handle", "f", T.access_ptr(A, "r"), T.address_of(C[0]))

    assert tilelang.compile(main, target="sm_80")._signature.modified == ["C"]


def strided_copy():
    n, p, q = T.dynamic("n, p, q")

    @T.prim_func
    def main(A: T.StridedTensor((n, 2), (p, 1)), C: T.StridedTensor((n, 2), (q, 1))):
        with T.Kernel(n, threads=32) as i:
            T.copy(A[i, :], C[i, :])

    return main


class Imitation:
    def __init__(self, tensor):
        self.tensor = tensor

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.tensor, name)


ODD = {
    "negated": lambda x: x._neg_view(),
    "conjugated": lambda x: torch.complex(x, x).conj(),
    "expanded": lambda x: x[:1].expand(x.shape),
    "windows": lambda x: x.as_strided(x.shape, (1,) * x.dim()),
    "sparse": lambda x: x.to_sparse(),
    "nested": lambda x: torch.nested.as_nested_tensor([x, x]),
    "meta": lambda x: x.to("meta"),
    "zeros with no memory": lambda x: torch._efficientzerotensor(x.shape),
    "parameter": torch.nn.Parameter,
    "imitation": Imitation,
    "none": lambda x: None,
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("odd", ODD)
@pytest.mark.parametrize("kind", ["contiguous", "strided", "pointers"])
def test_a_warm_call_takes_only_what_binding_does(kind, odd, position):
    kernel = build({"contiguous": double, "strided": strided_copy(), "pointers": double_at}[kind])
    args = [torch.rand((2, 2) if kind == "strided" else (4,)) for _ in range(2)]
    kernel(*args)
    args[position] = ODD[odd](args[position])
    try:
        kernel.bind(*args)
    except TileError as error:
        with pytest.raises(TileError) as caught:
            kernel(*args)
        assert caught.value.message == error.message
    else:
        is_overlap = odd in ("expanded", "windows") and (kind != "strided" or position == 0)
        assert is_overlap or odd == "parameter" or (kind, odd) == ("pointers", "none")


def test_a_replaced_tensor_is_checked():
    kernel = build(strided_copy(), out_idx=None)
    bound = kernel.bind(torch.ones(3, 2), torch.ones(3, 2))
    for other in (torch.ones(2, 2), torch.ones(3, 4)[:, :2], torch.ones(3, 2).half(), torch.ones(3, 2)._neg_view()):
        for run in (kernel.run, kernel.simulate_bound):
            with pytest.raises(TileError, match="argument C"):
                run({**bound, "C": other})
