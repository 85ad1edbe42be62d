"""The kernels that the estimate is fitted to, and those that it is judged on. No size is in both."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.kernels import CATALOGUE

from . import probes

Sizes = dict[str, int]


@dataclass(frozen=True)
class Sample:
    """One kernel of the library or of `probes`. With `sizes`, those are left to run time, and it runs at each."""

    name: str
    options: Mapping[str, Any]
    sizes: Sequence[Sizes] = field(default=({},))
    target: str = "sm_90a"

    def compile(self) -> Any:
        options = {**self.options, **{name: T.dynamic(name) for name in self.sizes[0]}}
        factory = CATALOGUE[self.name].factory if self.name in CATALOGUE else getattr(probes, self.name)
        settings = {"out_idx": factory.out_idx, "pass_configs": factory.pass_configs}
        return tilelang.compile(factory.get_tir(**options), target=self.target, **settings)

    def inputs(self, kernel: Any, sizes: Sizes) -> list[torch.Tensor]:
        if self.name in CATALOGUE:
            return CATALOGUE[self.name].inputs({**self.options, **sizes}, "cuda")
        given = (each for each in kernel.params if not each.is_output)
        return [torch.randn(each.shape, dtype=each.torch_dtype, device="cuda") for each in given]


def _product(**values: Sequence[Any]) -> list[dict[str, Any]]:
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def _named(names: str, *rows: Sequence[Any]) -> list[dict[str, Any]]:
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


def _draw(
    seed: int, count: int, name: str, shapes: Sequence[Any], tiles: Sequence[Any], at_run_time: int = 0, **fields: Any
) -> Iterator[Sample]:
    """Tiles at random, each for one shape, or else for so many shapes `at_run_time`."""
    source = random.Random(seed)
    if not at_run_time:
        pairs = list(itertools.product(shapes, tiles))
        return (
            Sample(name, {**shape, **tile}, **fields) for shape, tile in source.sample(pairs, min(count, len(pairs)))
        )
    return (Sample(name, tile, source.sample(shapes, at_run_time), **fields) for tile in source.sample(tiles, count))


_GEMM_TILES = [
    tile
    for tile in _product(
        block_M=(32, 64, 64, 128, 128, 128, 192, 256, 256),
        block_N=(32, 64, 96, 128, 128, 192, 256, 256),
        block_K=(32, 64, 64, 128),
        stages=(1, 2, 3, 3, 4, 4, 6),
        threads=(128, 128, 256, 256, 384, 512),
    )
    if 16 <= tile["block_M"] * tile["block_N"] / tile["threads"] <= 200
    if (tile["block_M"] + tile["block_N"]) * tile["block_K"] * tile["stages"] * 2 <= 224 * 1024
    if (tile["threads"] == 384) <= (tile["block_M"] == 192)
]
_ATTENTION_TILES = [
    {"block_M": rows, "threads": threads, **rest}
    for rows, threads in ((32, 64), (64, 128), (64, 128), (128, 128), (128, 256), (128, 256), (192, 384), (256, 256))
    for rest in _product(block_N=(32, 64, 128, 128), stages=(1, 2, 2, 3))
]
_ROW_TILES = _product(block_M=(1, 2, 4), threads=(64, 128, 256, 512, 1024))
_PLAIN_TILES = _product(block_M=(1, 4, 16), block_N=(128, 512, 2048), threads=(128, 256))
_HEADS = "batch heads length dim causal"


def training() -> list[Sample]:
    gemms = _named(
        "M N K", (3072, 3072, 3072), (6144, 6144, 2048), (768, 768, 768), (1280, 1280, 8192), (128, 7168, 5120),
        (32, 10240, 6144), (16384, 1536, 384), (512, 5120, 3072), (2560, 2560, 1024), (7168, 7168, 7168),
    )  # fmt: skip
    heads = _named(
        _HEADS, (2, 24, 3072, 128, False), (2, 24, 3072, 128, True), (6, 12, 1536, 64, False), (3, 20, 2560, 64, True),
        (1, 12, 768, 128, False), (24, 12, 384, 64, False),
    )  # fmt: skip
    rows = _named("M N", (12288, 1024), (6144, 6144), (98304, 256), (1536, 16384), (384, 2048), (3072, 3072))
    squares = _named("M N", (1024, 1024), (6144, 6144))
    sums = _named("M N", (2048, 8192), (49152, 1024))
    return [
        *_draw(1, 130, "gemm", gemms, _GEMM_TILES, 5),
        *_draw(2, 110, "gemm", gemms, _GEMM_TILES),
        *_draw(3, 20, "gemm", gemms, _GEMM_TILES, 3, target="sm_80"),
        *_draw(4, 80, "attention", heads, _ATTENTION_TILES),
        *_draw(5, 6, "attention", heads, _ATTENTION_TILES, target="sm_80"),
        *_draw(6, 60, "softmax", rows, _ROW_TILES),
        *_draw(7, 30, "add", rows, _PLAIN_TILES),
        *_draw(8, 16, "transpose", squares, _product(block=(32, 64), padding=(None, 0, 1), threads=(128, 256))),
        *_draw(9, 14, "row_sums", sums, _product(lanes=(1, 4, 32, 128), threads=(128, 256))),
        *_draw(10, 14, "scatter", [{"N": 1 << 21}], _product(
            sums=(1, 8, 32, 256, 4096, 1 << 16, 1 << 21), block=(256, 2048), threads=(256,))),
        *_draw(11, 20, "iterate", [{"N": 3 << 20}], _product(
            function=("fma", "exp", "divide", "tanh", "erf"), steps=(8, 64), block=(256, 2048), threads=(256,))),
        *_draw(12, 24, "tiled_sums", sums, _product(
            block_M=(8, 32), block_N=(64, 256), stages=(0, 1, 2, 4), threads=(128, 256))),
    ]  # fmt: skip


def held_out() -> list[Sample]:
    """The three kernels of the library that were fitted to, at other sizes, and eleven that were not."""
    gemms = _named(
        "M N K", (4096, 4096, 4096), (1024, 1024, 1024), (64, 8192, 8192), (2048, 11008, 4096), (8192, 2048, 640)
    )
    heads = _named(_HEADS, (4, 16, 2048, 128, False), (1, 32, 4096, 128, True), (8, 16, 1024, 64, True))
    rows = _named("M N", (8192, 8192), (32768, 512), (2048, 4096))
    plain = [tile for tile in _GEMM_TILES if {tile["block_M"], tile["block_N"]} <= {64, 128} and tile["threads"] < 384]
    images = _named("batch height width channels filters", (32, 28, 28, 256, 256), (16, 56, 56, 64, 128))
    return [
        *_draw(21, 30, "gemm", gemms, _GEMM_TILES),
        *_draw(22, 14, "attention", heads, _ATTENTION_TILES),
        *_draw(23, 12, "softmax", rows, _ROW_TILES),
        *_draw(24, 10, "rms_norm", rows, _ROW_TILES),
        *_draw(25, 8, "cumsum", rows, _product(block_M=(1, 4, 8), block_N=(256, 512), threads=(128, 256))),
        *_draw(26, 8, "per_token_cast", rows, _product(block_M=(8, 32, 64), threads=(128, 256))),
        *_draw(27, 8, "topk_routing", _named("tokens experts k", (32768, 128, 4), (8192, 256, 8)), _product(
            block_M=(4, 16, 32), threads=(128, 256))),
        *_draw(28, 8, "w4a16_gemv", _named("N K", (14336, 4096), (16384, 16384)), _product(
            rows=(1, 2, 4, 8), threads=(64, 128))),
        *_draw(29, 8, "split_k_gemm", _named("M N K splits", (256, 512, 16384, 8), (1024, 1024, 8192, 2)), plain),
        *_draw(30, 8, "grouped_gemm", _named("M N K groups", (8192, 2048, 2048, 8)), plain),
        *_draw(31, 8, "conv2d", images, plain),
        *_draw(32, 4, "attention_backward", heads, _named("block_M block_N threads", (64, 128, 256), (64, 64, 128))),
        *_draw(33, 4, "mla_decode", _named("batch heads length", (64, 128, 2048), (128, 64, 1024)), _product(
            block_N=(32, 64))),
        *_draw(34, 4, "gated_delta_rule", _named("batch heads length dim", (4, 16, 2048, 128)), _product(
            chunk=(32, 64), block_V=(32, 64))),
    ]  # fmt: skip


@dataclass(frozen=True)
class Contest:
    """A shape at which `auto` is compared with trying every one of some tiles."""

    name: str
    shape: Mapping[str, Any]
    tiles: Sequence[Mapping[str, Any]]


def contests() -> list[Contest]:
    def gemm_tiles(rows: Sequence[int], columns: Sequence[int]) -> list[dict[str, Any]]:
        return [
            tile
            for tile in _product(
                block_M=rows, block_N=columns, block_K=(32, 64, 128), stages=(2, 3, 4, 6), threads=(128, 256))
            if (tile["block_M"] + tile["block_N"]) * tile["block_K"] * tile["stages"] * 2 <= 224 * 1024
            if tile["block_M"] * tile["block_N"] <= 128 * tile["threads"]
        ]  # fmt: skip

    large, attention = gemm_tiles((64, 128, 256), (64, 128, 256)), [
        {"block_M": rows, "threads": threads, **rest}
        for rows, threads in ((64, 128), (128, 128), (128, 256), (192, 384), (256, 256))
        for rest in _product(block_N=(64, 96, 128, 192), stages=(1, 2, 3))
    ]  # fmt: skip
    rows = _product(block_M=(1, 2, 4, 8, 16, 32, 64, 128), threads=(32, 64, 128, 256, 512, 1024))
    gemms = _named("M N K", (4096, 4096, 4096), (1024, 1024, 1024), (2304, 4096, 1024))
    heads = _named(_HEADS, (4, 16, 2048, 128, False), (2, 16, 4096, 128, True), (8, 16, 1024, 64, False))
    return [
        *(Contest("gemm", shape, large) for shape in gemms),
        Contest("gemm", {"M": 64, "N": 8192, "K": 8192}, gemm_tiles((32, 64), (32, 64, 128))),
        *(Contest("attention", shape, attention) for shape in heads),
        *(
            Contest("softmax", shape, [t for t in rows if 1 <= t["block_M"] * shape["N"] / t["threads"] <= 256])
            for shape in _named("M N", (8192, 8192), (65536, 128), (4096, 2000))
        ),
    ]  # fmt: skip
