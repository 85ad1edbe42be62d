"""The tiles that a report keeps."""

import base64
import gzip
import json

import numpy as np
import pytest
import torch

from workbench import schema
from workbench.debug import evidence
from workbench.debug.evidence import Clue, WrittenTile, keep


def array(tiles, position):
    data = tiles["arrays"][position]
    planes = np.frombuffer(gzip.decompress(base64.b64decode(data["gzip"])), np.uint8)
    return torch.from_numpy(planes.reshape(np.dtype(data["type"]).itemsize, -1).T.copy().view(data["type"]).ravel())


def write(value, name="acc", bx=0, k=0, **fields):
    return WrittenTile(name, "kernel.py", 3, {"bx": bx}, {"k": k}, value, **fields)


def noise(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    "name",
    [
        "float8_e4m3fn",
        "float8_e5m2",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
    ],
)
def test_every_bit_pattern_keeps_its_value(name):
    dtype = getattr(torch, name)
    bits = torch.randint(256, (24, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    value = bits.view(dtype).T
    tiles = keep([write(value)]).tiles
    (kept,) = tiles["writes"]
    assert (kept["dtype"], kept["shape"], kept["wrong"]) == (name, list(value.shape), None)
    assert repr(array(tiles, kept["values"]["value"]).tolist()) == repr(value.reshape(-1).tolist())


def test_a_long_run_is_cut_around_its_finding():
    right = torch.zeros(64, 64, dtype=torch.bool)
    pool = [noise(seed, 64, 64) for seed in range(101)]
    writes = [write(pool[k % 101], k=k, expected=pool[k % 101], wrong=right) for k in range(2_500)]
    writes[2_400] = write(pool[0] + 1, k=2_400, expected=pool[0], wrong=~right, unwritten=torch.eye(64).bool())
    kept = keep(writes, [Clue("It is off by one.", write=2_400)])
    tiles = kept.tiles
    assert len(tiles["writes"]) == evidence.MOST_WRITES and "2,000 of the 2,500" in tiles["note"]
    assert 0.9 * evidence.BUDGET_BYTES < sum(len(each["gzip"]) for each in tiles["arrays"]) <= evidence.BUDGET_BYTES
    opening = tiles["writes"][tiles["opening"]]
    assert kept.findings[0].write == tiles["opening"] and opening["loops"] == [{"name": "k", "value": 2_400}]
    assert all("values" in each for each in tiles["writes"][tiles["opening"] - 10 : tiles["opening"] + 10])
    marks = schema.WRONG + schema.UNWRITTEN * torch.eye(64).ravel()
    assert torch.equal(array(tiles, opening["values"]["marks"]), marks)
    json.dumps(tiles, allow_nan=False)


def test_of_a_huge_tile_the_part_with_the_first_wrong_element_is_kept():
    value, expected = noise(0, 600, 512), noise(1, 600, 512)
    wrong = torch.zeros(600, 512, dtype=torch.bool)
    wrong[590, 7] = True
    tiles = keep([write(value, expected=expected, wrong=wrong)]).tiles
    values = tiles["writes"][0]["values"]
    first, part = values["first"], array(tiles, values["expected"])
    assert first <= 590 * 512 + 7 < first + len(part)
    assert torch.equal(part, expected.ravel()[first : first + len(part)])
    assert sum(len(each["gzip"]) for each in tiles["arrays"]) <= evidence.BUDGET_BYTES
