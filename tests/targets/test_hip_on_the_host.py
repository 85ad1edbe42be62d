"""Whole kernels, from the language to HIP, run on the host. The simulator checks their IR; this checks their text."""

import pytest

from tests.generated import checking
from tests.generated.moves import generate
from tests.places import Place
from tests.targets import hip_on_host
from tests.targets.final_ir import needs_clang
from tilelang_core.kernels import CATALOGUE

pytestmark = needs_clang


class _Host(Place):
    def call(self, kernel, *arguments):
        bound = kernel.bind(*arguments)
        for param in kernel.params:
            if param.is_output:
                bound[param.name].untyped_storage().fill_(0xFF)
        hip_on_host.run(kernel, bound)
        return kernel.result(bound)


HOST = _Host("host", "gfx942", simulated=True)


@pytest.mark.parametrize("name", ["softmax", "cumsum", "topk_routing", "split_k_gemm", "fp8_gemm", "attention_causal"])
def test_library_kernel(name):
    entry = CATALOGUE[name]
    options = entry.options_for(HOST.target, entry.small)
    inputs = entry.inputs(options)
    entry.check(options, inputs, HOST.call(entry.compile(options, HOST.target), *inputs))


@pytest.mark.parametrize("seed", range(4))
def test_generated_kernel(seed):
    checking.check(generate(seed), HOST)
