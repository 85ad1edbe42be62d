"""What libraries written for upstream take from it beside the language."""

import dataclasses
import importlib

import pytest
import torch
from tilelang_core.autotuner import AutoTuneImpl
from tilelang_core.contrib import nvcc
from tilelang_core.cuda import target as cuda

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.compat import tvm_names
from tilelang_core.targets.cuda.flags import for_nvrtc

Vector = T.Tensor((64,), "float32")


def calling(function):
    @T.prim_func
    def main(A: Vector):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                A[i] = T.call_extern("float32", function, A[i])

    return main


def test_every_name_of_tvm_that_only_moved_is_where_the_table_says():
    homes = {home for names in tvm_names._NAMES.values() for home in names.values() if home}
    for module, _, name in (home.rpartition(".") for home in homes):
        assert callable(getattr(importlib.import_module(module), name))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("-O3 -Wno-deprecated-declarations -Wall -Werror -g -lcuda -L /lib --expt-extended-lambda -t4", ""),
        ("-gencode arch=compute_90a,code=sm_90a -arch=sm_80 -Xcompiler -fPIC -Xcompiler=-O2 --threads 4", ""),
        ("--Werror all-warnings -lineinfo --use_fast_math -DA=1 -UB", "-lineinfo --use_fast_math -DA=1 -UB"),
        ("-D A=1 -isystem /a", "--define-macro=A=1 --include-path=/a"),
        ("-maxrregcount 64 --fmad false -std=c++20", "--maxrregcount=64 --fmad=false --std=c++20"),
        ("-Xptxas -v,-O2 --ptxas-options=-w", "--ptxas-options=-v --ptxas-options=-O2 --ptxas-options=-w"),
    ],
)
def test_flags_for_nvcc(flags, options):
    assert for_nvrtc([flags]) == options.split() == for_nvrtc(flags.split())


def test_a_header_given_with_include_has_the_basics(tmp_path):
    header = tmp_path / "a header.h"
    header.write_text(
        "#include <cstdint>\n#include <tl_templates/cuda/common.h>\n"
        "__device__ inline float marked(float x) {\n"
        "  uint32_t bits; __builtin_memcpy(&bits, &x, 4); return __uint_as_float(bits ^ 12345) + float(__half(x));\n}\n"
    )
    flags = ["-include", "tl_templates/cuda/gemm.h", "-include", str(header)]
    assert "12345" in tilelang.compile(calling("marked"), target="sm_90a", compile_flags=flags).ptx
    header.write_text("#include <cute/tensor.hpp>\nusing Tile = cute::Layout<int>;\n")
    with pytest.raises(tilelang.TileError, match="CUTLASS, which this compiler does not have"):
        tilelang.compile(calling("other"), target="sm_90a", compile_flags=flags).binary  # noqa: B018

    @T.prim_func
    def plain(A: Vector):
        with T.Kernel(1, threads=64):
            T.fill(A, 3)

    assert "st.global" in tilelang.compile(plain, target="sm_90a", compile_flags=flags).ptx


@pytest.mark.parametrize(
    ("question", "true_of"),
    [
        (cuda.target_is_ampere, "sm_80 sm_89"),
        (cuda.target_is_sm120, "sm_120"),
        (cuda.target_has_async_copy, "sm_80 sm_89 sm_90a sm_120"),
        (cuda.target_has_stmatrix, "sm_90a sm_120"),
        (nvcc.have_pdl, "sm_90a sm_120"),
        (nvcc.have_tma, "sm_90a sm_120"),
    ],
)
def test_questions_about_a_target(question, true_of):
    targets = ("cpu", "gfx942", "sm_80", "sm_89", "sm_90a", "sm_120")
    assert [target for target in targets if question(target)] == true_of.split()


def test_a_subclass_of_the_tuner_can_add_to_the_key_of_its_winner():
    @dataclasses.dataclass
    class Keyed(AutoTuneImpl):
        key: str = ""

        def get_tunner(self):
            tuner = super().get_tunner()
            tuner.generate_cache_key = lambda *_: self.key
            return tuner

    @tilelang.jit(target="cpu")
    def clear(threads=32):
        @T.prim_func
        def main(A: Vector):
            with T.Kernel(1, threads=threads):
                T.clear(A)

        return main

    def tried(key):
        seen = []
        tune = tilelang.autotune(configs=[{"threads": 64}], warmup=1, rep=1, progress=lambda *each: seen.append(each))
        fields = {each.name: getattr(tune(clear), each.name) for each in dataclasses.fields(AutoTuneImpl)}
        assert Keyed(**fields, key=key)().config == {"threads": 64}
        return len(seen)

    assert [tried("a"), tried("a"), tried("b")] == [1, 0, 1]


@pytest.mark.no_gpu
def test_calls_are_simulated_on_request(monkeypatch):
    @tilelang.jit
    def shifted(A: Vector, forget):
        B = T.empty((64,), "float32")
        with T.Kernel(1, threads=64):
            held = T.alloc_fragment((64,), "float32")
            T.copy(A[: 32 if forget else 64], held[: 32 if forget else 64])
            for i in T.Parallel(64):
                B[i] = held[i] + 1
        return B

    a = torch.randn(64)
    with pytest.raises(tilelang.TileError):
        shifted.with_options(target="sm_80")(a, False)
    monkeypatch.setenv("TILELANG_SIMULATE", "1")
    for function in (shifted, shifted, shifted.with_options(target="gfx942")):
        assert torch.equal(function(a, False), a + 1)
    assert str(shifted.compile(a, False).target) == "sm_90a"
    with pytest.raises(tilelang.TileError, match="held"):
        shifted(a, True)
