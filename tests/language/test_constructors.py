"""Statements and values that are built by a call, as helpers with no decorator must build them."""

import pytest
import torch
from tvm import tirx

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.language.kernel_text import inputs, run, traced
from tests.places import assert_same, integers, on, on_hopper, on_nvidia


def sort_pair(values, i, j):
    with T.If(values[i] > values[j]), T.Then():
        larger = values[i]
        T.buffer_store(values, T.BufferLoad(values, [j]), [i])
        T.buffer_store(values, larger, [j])


def test_a_plain_helper_branches_and_stores(where):
    @T.prim_func
    def kernel(A: T.Tensor((32, 4), "float32"), B: T.Tensor((32, 4), "float32")):
        with T.Kernel(1, threads=32):
            tx, row = T.get_thread_binding(), T.alloc_local((4,), "float32")
            T.copy(A[tx, :], row)
            for i, j in [(0, 1), (2, 3), (0, 2), (1, 3), (1, 2)]:
                sort_pair(row, i, j)
            T.copy(row, B[tx, :])

    a = torch.randn(32, 4)
    assert_same(where.run(kernel, a), a.sort().values)


def test_the_second_arm_takes_every_thread_that_the_first_leaves(where):
    @T.prim_func
    def kernel(A: T.Tensor((2,), "int32"), B: T.Tensor((2, 64), "int32")):
        with T.Kernel(2, threads=64) as bx:
            tx = T.get_thread_binding()
            with T.If(T.And(tx < 32, A[bx] > 0)):
                with T.Then(), T.If(tx < 8):
                    with T.Then():
                        B[bx, tx] = 1
                    with T.Else():
                        B[bx, tx] = 2
                with T.Else():
                    B[bx, tx] = 3

    assert_same(where.run(kernel, torch.tensor([1, 0]).int()), [[1] * 8 + [2] * 24 + [3] * 32, [3] * 64])


def test_a_constant_condition_picks_its_arm():
    body = "with T.If({}):\n  with T.Then():\n    Out[0] = 1\n  with T.Else():\n    Out[1] = 2"
    assert run(body.format(True))[:2] == [1, -77]
    assert run(body.format(False))[:2] == [-77, 2]


def test_while_loads_its_condition_again(where):
    @T.prim_func
    def kernel(A: T.Tensor((32,), "int32"), B: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tx, left, bits = T.get_thread_binding(), T.alloc_var("int32"), T.alloc_var("int32")
            left = A[tx]
            with T.While(T.And(left > 0, bits < 9)):
                left >>= 1
                bits += 1
            B[tx] = bits

    a = torch.arange(32).int() ** 2
    assert_same(where.run(kernel, a), [min(value.bit_length(), 9) for value in a.tolist()])


@pytest.mark.parametrize(
    ("body", "message", "line"),
    [
        ("with T.Then():\n  Out[0] = 1", "not inside T.If", 0),
        ("with T.If(A[0] > 0), T.Else():\n  Out[0] = 1", "T.Else is out of place", 0),
        ("with T.If(A[0] > 0):\n  pass", "no T.Then", 1),
        ("with T.If(A[0] > 0):\n  with T.Then():\n    Out[0] = 1\n  Out[1] = 1", "in neither", 3),
        ("x = 1\nwith T.If(A[0] > 0), T.Then():\n  x = 2\nOut[0] = x", "a plain name cannot change", 2),
        ("with T.While(bx == 0):\n  Out[0] = 1", "never ends", 0),
        ("Out[0] = T.call_intrin('float32', 'tirx.cube', A[0])", "knows no operation 'cube'", 0),
        ("T.view(A, (2, 4), strides=(8, 1))", "ends past `A`", 0),
        ("Out[0] = T.cast(A[0], T.float8_e3m4)", "no supported device", 0),
        ("T.ds_read_tr16_b64(A[0])", "another vendor's hardware", 0),
    ],
)
def test_a_misuse_names_its_line(body, message, line):
    with pytest.raises(tilelang.TileError, match=message) as caught:
        traced(body)
    assert caught.value.lineno == 4 + line


def test_values_by_constructors():
    a, i = (each.tolist() for each in inputs())
    body = """
        old = T.bind(Out[0])
        Out[0] = 5
        Out[1] = old
        name = T.Var("name")
        Out[2] = T.Let(name * name, {name: I[0] + 1})
        Out[3] = T.Div(-7 - I[1], 2) * 10 + T.Mod(-7, I[0] * 0 + 4)
        both = T.vectorcombine("float32x4", A[0:2], A[4:6])
        Out[4:6] = T.Shuffle([T.vectorhigh("float32x2", both), T.vectorlow("float32x2", both)], [3, 0])
        Out[6] = T.decl_buffer((2, 4), "float32", A.data)[1, 2]
        T.Assert(I[0] >= 0, "a permutation has no negative entry")
        Out[7] = T.call_intrin("float32", "tirx.floor", A[7])
    """
    assert run(body) == [5, -77, (i[0] + 1) ** 2, -((7 + i[1]) // 2) * 10 - 3, a[1], a[4], a[6], a[7] // 1]


def test_operations_that_have_only_a_name(where):
    @T.prim_func
    def kernel(A: T.Tensor((2, 32), "float16"), M: T.Tensor((2, 32), "float16"), P: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            M[0, tx] = T.call_intrin("float16", "tl.max_nan", A[0, tx], A[1, tx])
            M[1, tx] = T.call_intrin("float16", "tl.min_nan", A[0, tx], A[1, tx])
            P[tx] = T.call_intrin("uint32", "tl.pack_b16", A[0, tx], A[1, tx])

    a = torch.randn(2, 32).half()
    a[0, 3] = a[1, 5] = torch.nan
    extremes, packed = where.run(kernel, a, outputs=2)
    assert_same(extremes, torch.stack([a.amax(0), a.amin(0)]))
    assert_same(packed, a.T.contiguous().view(torch.int32)[:, 0])


@on_nvidia
@pytest.mark.parametrize(("unit", "each"), [("float16", 8), ("uint32", 4)])
def test_an_address_by_type_and_offset(where, unit, each):
    @T.prim_func
    def kernel(A: T.Tensor((8, 24), "float16"), B: T.Tensor((8, 32), "float16")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((8, 32), "float16")
            for i, j in T.Parallel(8, 4):
                to = T.tvm_access_ptr(T.type_annotation(unit), tile.data, (i * 4 + j) * each, each, 2)
                of = T.tvm_access_ptr(T.type_annotation(unit), A.data, (i * 3 + j) * each, each, 1)
                T.ptx_cp_async(to, of, each, predicate=j < 3)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.copy(tile, B)

    a = integers(8, 24, dtype="float16", limit=99)
    assert_same(where.run(kernel, a), torch.nn.functional.pad(a, (0, 8)))


@on("cpu", "sm_90a")
def test_a_pointer_is_tested_and_moved(where):
    @T.prim_func
    def kernel(address: T.ptr, B: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=4):
            later = T.make_tensor_from_addr(addr=T.handle_add_byte_offset(address, 8), shape=(4,), dtype="int32")
            tx = T.get_thread_binding()
            B[tx] = -1 if T.isnullptr(address) else later[tx]

    compiled = where.compile(kernel)
    assert_same(where.call(compiled, torch.arange(6).int()), [2, 3, 4, 5])
    assert_same(where.call(compiled, None), [-1] * 4)


@on_hopper
def test_methods_of_a_meta_class_are_macros(where):
    @T.meta_class
    class Counter:
        def __init__(self):
            self.count = T.alloc_var("int32")

        def add_if_positive(self, value):
            if value > 0:
                self.count += T.KernelLaunchFrame.Current().get_num_threads()

    @T.prim_func
    def kernel(A: T.Tensor((32, 4), "int32"), B: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tx, counter = T.get_thread_binding(), Counter()
            for j in T.serial(4):
                counter.add_if_positive(A[tx, j])
            B[tx] = counter.count

    a = integers(32, 4, dtype="int32")
    assert_same(where.run(kernel, a), (a > 0).sum(1) * 32)
    assert T.KernelLaunchFrame.Current() is None


def test_a_program_describes_its_tensors():
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Tensor((n, 4), "int8"), scale: T.float32):
        with T.Kernel(1):
            A[0, 0] = scale

    tensor, number = map(kernel.buffer_map.get, kernel.params)
    assert (tensor.name, tensor.dtype, str(tensor.shape), number) == ("A", "int8", "(n, 4)", None)
    marked = kernel.with_attrs({"global_symbol": "other", "mine": 1})
    assert (marked.name, marked.attrs["mine"]) == ("other", 1)
    assert "mine" not in marked.without_attr("mine").attrs


def test_a_plain_helper_loops_in_a_with_block(where):
    def running_sums(source, target, row):
        total = T.alloc_local((1,), "int32")
        total[0] = 0
        with T.serial(1, 8, 2) as j:
            total[0] += source[row, j]
            target[row, j // 2] = total[0]

    @T.prim_func
    def kernel(A: T.Tensor((32, 8), "int32"), B: T.Tensor((32, 4), "int32")):
        with T.Kernel(1, threads=32):
            running_sums(A, B, T.get_thread_binding())

    a = integers(32, 8, dtype="int32")
    assert_same(where.run(kernel, a), a[:, 1::2].cumsum(1))


def let(value, body):
    name = tirx.Var("named", value.dtype)
    return tirx.Let(name, value, body(name))


def test_a_let_of_tvm_evaluates_its_value_once(where):
    @T.prim_func
    def kernel(A: T.Tensor((32,), "int32"), Count: T.Tensor((32,), "int32"), B: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()

            def with_step(step):
                old = T.atomic_add(Count[tx], step, return_prev=True)
                name = tirx.Var("old", "int32")
                return tirx.Let(name, old, T.Select(step != 0, name * name + step, 7))

            B[tx] = let(A[tx] + 1, with_step)

    a, count = integers(32, dtype="int32"), integers(32, dtype="int32")
    before = count.clone()
    assert_same(where.run(kernel, a, count), torch.where(a != -1, before * before + a + 1, 7))
    assert_same(count, before + a + 1)


@on_hopper
def test_each_warp_starts_a_copy_of_its_own(where):
    @T.prim_func
    def kernel(A: T.Tensor((8, 64), "float32"), Rows: T.Tensor((3,), "int32"), B: T.Tensor((3, 64), "float32")):
        with T.Kernel(1, threads=96):
            tile, full = T.alloc_shared((3, 64), "float32"), T.alloc_barrier([32] * 3)
            warp = T.get_warp_idx(32)
            T.tma_copy(A[Rows[warp], :], tile[warp, :], barrier=full[warp], leader_scope_threads=32)
            T.mbarrier_arrive(full[warp])
            for each in T.serial(3):
                T.mbarrier_wait_parity(full[each], 0)
            T.copy(tile, B)

    a, rows = integers(8, 64), torch.tensor([5, 5, 2]).int()
    assert_same(where.run(kernel, a, rows), a[rows])
