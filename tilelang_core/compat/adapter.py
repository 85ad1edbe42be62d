"""Upstream's launchers, for programs that import or patch them. No kernel of ours is launched through one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from ..runtime.launch.blame import at_caller


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise at_caller("this compiler launches kernels itself, and has no adapters", fix="call the kernel")


class BaseKernelAdapter:
    """`kernel.adapter` is the kernel itself, and no instance of this class. So a patch here changes nothing."""

    func = None
    params: Sequence[Any] = ()
    __init__ = __call__ = _post_init = _convert_torch_func = _legalize_result_idx = get_kernel_source = _refuse
    get_current_stream_functor = get_current_device_functor = staticmethod(_refuse)


class TVMFFIKernelAdapter(BaseKernelAdapter):
    pass


class CythonKernelAdapter(BaseKernelAdapter):
    pass


class NVRTCKernelAdapter(BaseKernelAdapter):
    pass
