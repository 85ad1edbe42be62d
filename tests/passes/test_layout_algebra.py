import numpy as np
import pytest

from tilelang_core.layout import distribute, fit, transfer
from tilelang_core.layout.algebra import OFFSET, REGISTER, THREAD, Layout
from tilelang_core.layout.shared import swizzled

ACCUMULATOR = Layout.parse("16x8: 2r2 8t4, 4t1 2r1")


def test_the_mma_accumulator_matches_its_table():
    rows, columns = np.indices((16, 8))
    assert np.array_equal(ACCUMULATOR.position(THREAD, [rows, columns]), rows % 8 * 4 + columns // 2)
    assert np.array_equal(ACCUMULATOR.position(REGISTER, [rows, columns]), rows // 8 * 2 + columns % 2)
    assert ACCUMULATOR.index(6, 3) == [9, 5]


@pytest.mark.parametrize("threads", [1, 32, 48, 96, 128, 384])
@pytest.mark.parametrize("shape", [(1,), (96,), (229,), (3, 229), (64, 64), (5, 7, 24), (128, 1)])
@pytest.mark.parametrize("replicas", [True, False])
def test_a_spread_layout_holds_each_element_once_for_each_replica(shape, threads, replicas):
    layout = distribute.spread(shape, threads, 4, replicas=replicas)
    assert layout.extent(THREAD) == threads and Layout.parse(str(layout)) == layout
    thread, register = np.indices((threads, layout.extent(REGISTER)))
    index = [np.broadcast_to(each, thread.shape) for each in layout.index(thread, register)]
    valid = np.all([each < size for each, size in zip(index, shape, strict=True)], axis=0)
    held = np.zeros(shape, int)
    np.add.at(held, tuple(each[valid] for each in index), 1)
    assert np.all(held == np.prod([digit.size for digit in layout.replicas]))
    assert replicas or not layout.replicas
    assert np.all((layout.position(THREAD, index) == thread - layout.replica(thread)) | ~valid)
    assert np.all((layout.position(REGISTER, index) == register) | ~valid)


@pytest.mark.parametrize(("columns", "bits", "width"), [(128, 16, 128), (96, 16, 64), (32, 8, 32), (32, 32, 128)])
def test_a_swizzle_xors_address_bits_as_the_hardware_does(columns, bits, width):
    rows, column = np.indices((16, columns))
    byte = column * bits // 8
    address = byte // width * 16 * width + rows * width + byte % width
    address ^= (address >> 7 & (width // 16 - 1)) << 4
    layout = swizzled((16, columns), bits)
    assert np.array_equal(layout.position(OFFSET, [rows, column]) * bits // 8, address)
    assert fit.fit_shared((16, columns), address * 8 // bits) == layout


def test_tables_are_fitted_or_refused():
    rows, columns = np.indices((16, 8))
    assert fit.fit_fragment((16, 8), (rows % 8 * 4 + columns // 2)[..., None]) == ACCUMULATOR
    assert fit.fit_fragment((16, 8), ((rows * 3 + columns) % 32)[..., None]) is None
    assert fit.fit_shared((16, 8), rows * 9 + columns).extent(OFFSET) == 15 * 9 + 8
    assert fit.fit_shared((16, 8), rows + columns) is None
    assert fit.fit_shared((16, 8), rows * 8 + (columns ^ rows % 8)).swizzle == (1, 8, 8)


def test_a_row_vector_is_copied_to_the_lanes_that_hold_its_row():
    row_of = transfer.IndexMap(lambda index: [index[0]])
    vector = transfer.push(ACCUMULATOR, row_of, (16,))
    assert str(vector) == "16: 2r1 8t4; copies 4t1"
    assert not transfer.keeps_copies_equal(ACCUMULATOR, vector)
    assert not transfer.is_local(ACCUMULATOR, transfer.IndexMap(lambda index: [index[1]]), vector)
    assert transfer.is_local(transfer.pull(vector, row_of, (16, 8), 2, fill=True), row_of, vector)
