"""Kernels as PyTorch operators."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import TileError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def gate_kernels(target):
    """Y = exp(X * scale) * W, for any number of rows."""
    rows = T.dynamic("rows")
    Rows = T.Tensor((rows, 48), "float32")

    @T.prim_func
    def forward(X: Rows, W: Rows, scale: T.float32, Y: Rows):
        with T.Kernel(rows) as row:
            for i in T.Parallel(48):
                Y[row, i] = T.exp(X[row, i] * scale) * W[row, i]

    @T.prim_func
    def backward(dY: Rows, Y: Rows, X: Rows, scale: T.float32, dX: Rows, dW: Rows):
        with T.Kernel(rows) as row:
            for i in T.Parallel(48):
                dX[row, i] = dY[row, i] * Y[row, i] * scale
                dW[row, i] = dY[row, i] * T.exp(X[row, i] * scale)

    return tilelang.compile(forward, out_idx=-1, target=target), tilelang.compile(
        backward, out_idx=[-2, -1], target=target
    )


def gate_op(device):
    forward, backward = gate_kernels(device)
    return tilelang.custom_op(f"tests::gate_{device}", forward, backward=backward)


def reference(x, w, scale):
    return (x * scale).exp() * w


def inputs(rows, device):
    return [torch.randn(rows, 48, device=device, requires_grad=True) for _ in range(2)]


def assert_same_with_gradients(ours, theirs, tensors):
    results = [function(*tensors) for function in (ours, theirs)]
    gradients = [torch.autograd.grad(result.sum(), tensors) for result in results]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("device", DEVICES)
def test_autograd_and_torchs_own_checks(device):
    gate = gate_op(device)
    assert_same_with_gradients(lambda x, w: gate(x, w, 0.5), lambda x, w: reference(x, w, 0.5), inputs(5, device))
    checks = torch.library.opcheck(gate, (*inputs(5, device), 0.5))
    assert set(checks.values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", DEVICES)
def test_one_compiled_graph_serves_every_size(device):
    gate, graphs = gate_op(device), []

    def backend(graph, example):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager" if device == "cpu" else "inductor")(graph, example)

    def model(x, w, gate=gate):
        return gate(x.T.contiguous().T.sin(), w, 0.5) + x

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for rows in (5, 70):
        assert_same_with_gradients(compiled, lambda x, w: model(x, w, reference), inputs(rows, device))
    assert len(graphs) == 1


@tilelang.jit(target="cpu")
def weigh(X, W, power=1):
    n = T.const("n")
    X: T.Tensor((n,))
    W: T.Tensor((n,))
    Y = T.empty((n,))
    with T.Kernel(1):
        for i in T.Parallel(n):
            Y[i] = X[i] * T.pow(W[i], power)
    return Y


def test_a_jit_function_with_a_python_backward():
    operator = tilelang.custom_op(
        "tests::weigh",
        weigh,
        example=(torch.ones(3), torch.ones(3)),
        backward=lambda grad_Y, W: weigh(grad_Y, W, power=2),
        differentiable=["X"],
        power=2,
    )
    compiled = torch.compile(lambda x, w: operator(x, w), backend="aot_eager", fullgraph=True)
    for size in (4, 9, 30):
        x, w = torch.randn(size, requires_grad=True), torch.randn(size)
        assert_same_with_gradients(lambda x, w=w: compiled(x, w), lambda x, w=w: x * w**2, [x])


def two_outputs(name, backward, device="cpu"):
    @T.prim_func
    def forward(X: T.Tensor((8,)), scale: T.float32, Y: T.Tensor((8,)), Z: T.Tensor((8,))):
        with T.Kernel(1):
            for i in T.Parallel(8):
                Y[i] = scale * X[i]
                Z[i] = 3 * X[i]

    kernel = tilelang.compile(forward, out_idx=[-2, -1], target=device)
    return tilelang.custom_op(f"tests::{name}_{device}", kernel, backward=backward)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_that_the_backward_does_not_take_is_an_error(compiled):
    operator = two_outputs(f"partly{compiled}", lambda dY, scale: dY * scale)
    run = torch.compile(lambda *args: operator(*args), backend="aot_eager", fullgraph=True) if compiled else operator
    x = torch.ones(8, requires_grad=True)
    y, z = run(x, 2.0)
    assert torch.autograd.grad((y + z.detach()).sum(), x)[0].tolist() == [2] * 8
    for loss in (lambda y, z: (y + z).sum(), lambda y, z: z[3]):
        with pytest.raises(TileError, match="(?s)output Z.*dZ"):
            loss(*run(x, 2.0)).backward()


def test_parameters_with_defaults_are_matched_too():
    operator = two_outputs("defaults", lambda dY, dZ=0, *, scale=1.0, unrelated=3: dY * scale + dZ * unrelated)
    x = torch.ones(8, requires_grad=True)
    for loss, expected in [(lambda y, z: y + z, 5), (lambda y, z: y, 2), (lambda y, z: z, 3)]:
        assert torch.autograd.grad(loss(*operator(x, 2.0)).sum(), x)[0].tolist() == [expected] * 8


@pytest.mark.gpu
def test_a_gradient_that_is_lost_in_a_cuda_graph_gives_nan():
    two_outputs("graphed", lambda dY: dY * 2, "cuda")
    backward = torch.ops.tests.graphed_cuda_backward
    dy, dz, graph = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    backward(dy, dz, [8])
    with torch.cuda.graph(graph):
        dx = backward(dy, dz, [8])
    graph.replay()
    assert dx.tolist() == [2] * 8
    dz[1] = 1
    graph.replay()
    assert dx.isnan().all()


def test_a_kernel_that_writes_in_place():
    @T.prim_func
    def bump(X: T.Tensor((8,)), by: T.int32):
        with T.Kernel(1):
            for i in T.Parallel(8):
                X[i] += by

    kernel = tilelang.compile(bump, target="cpu")
    operator, x = tilelang.custom_op("tests::bump", kernel), torch.zeros(8)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def model(x):
        before = x * 2
        operator(x, 3)
        return before + x

    assert model(x).tolist() == x.tolist() == [3] * 8
    with pytest.raises(TileError, match="writes its argument X"):
        tilelang.custom_op("tests::bump_again", kernel, backward=kernel)


def test_mistakes_are_named():
    forward, _ = gate_kernels("cpu")
    with pytest.raises(TileError, match="namespace"):
        tilelang.custom_op("gate", forward)
    with pytest.raises(TileError, match="example"):
        tilelang.custom_op("tests::no_example", weigh)
    with pytest.raises(TileError, match="takes dZ"):
        tilelang.custom_op("tests::unknown", forward, backward=lambda dZ: dZ)
    operator = tilelang.custom_op("tests::too_few", forward, backward=lambda dY: dY)
    with pytest.raises(TileError, match="gradients of X, W"):
        operator(*inputs(2, "cpu"), 1.0).sum().backward()


@pytest.mark.gpu
def test_cuda_graphs():
    gate = gate_op("cuda")
    graphed = torch.cuda.make_graphed_callables(lambda x, w: gate(x, w, 0.5), tuple(inputs(64, "cuda")))
    for _ in range(2):
        assert_same_with_gradients(graphed, lambda x, w: reference(x, w, 0.5), inputs(64, "cuda"))
    compiled = torch.compile(lambda x, w: gate(x, w, 0.5), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_with_gradients(compiled, lambda x, w: reference(x, w, 0.5), inputs(64, "cuda"))
