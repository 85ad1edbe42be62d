"""Annotations: what a kernel says about layouts, scheduling and its compilation. None changes a value it computes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ... import ir
from ...layout.annotations import Fragment, Layout, accepted
from ..program.builder import current, in_kernel
from ..program.diagnostics import describe, reject
from ..values.buffers import Buffer
from ..values.scalars import convert, static_int
from .arrangements import arrange


def _by_buffer(mapping: Any, what: str) -> list[tuple[Buffer, Any]]:
    if not isinstance(mapping, Mapping) or not all(isinstance(buffer, Buffer) for buffer in mapping):
        raise reject(f"{what} takes a dict whose keys are whole buffers, but got {describe(mapping)}")
    return list(mapping.items())


def annotate_layout(layout_map: Mapping[Any, Any]) -> None:
    """Pin the layouts of fragments, shared tiles and tensors. Their indices mean what they did."""
    builder = current("T.annotate_layout")
    for buffer, layout in _by_buffer(layout_map, "T.annotate_layout"):
        if buffer.space == "global":
            arrange(buffer, layout)
            continue
        if buffer.space == "tmem":
            builder.remark(f"the layout of `{buffer.name}` is ignored: tensor memory has that of the tensor cores")
            continue
        if buffer.space not in ("shared", "fragment"):
            builder.remark(f"`{buffer.name}` stays row-major: a thread's own storage takes no layout")
            continue
        if callable(layout) and not isinstance(layout, Layout):
            layout = Layout(buffer.shape, layout)
        is_reshaped = buffer.base is not buffer and buffer.base.dtype.bits == buffer.dtype.bits
        if is_reshaped and buffer.space == "fragment" and isinstance(layout, Fragment) and layout.shape == buffer.shape:
            buffer, layout = buffer.base, layout.reshape(buffer.base.shape)
        buffer.layout = layout
        threads = in_kernel("T.annotate_layout").launch.threads if buffer.space == "fragment" else None
        digits, declined = accepted(layout, ir.static_shape(buffer.var), threads)
        if buffer.var in builder.launch.grown:
            builder.remark(f"the layout of `{buffer.name}` is ignored, since a loop stores past its end")
        elif digits is not None:
            buffer.is_aliased = True
            if isinstance(layout, Fragment):
                builder.launch.first_threads[buffer.var] = layout.first_thread()
            builder.emit(ir.ops.ANNOTATE_LAYOUT.stmt(buffer.var, layout=digits))
        elif declined:
            builder.launch.dropped_layouts[buffer.base.var] = declined
            if isinstance(layout, Fragment):
                builder.launch.irregular_layouts[buffer.var] = layout
            builder.remark(f"for `{buffer.name}`, {declined}")


def annotate_safe_value(safe_value_map: Mapping[Any, Any]) -> None:
    """Set what a load from outside each of these tensors gives, in place of zero."""
    safe = current("T.annotate_safe_value").attributes.setdefault("safe_values", {})
    for buffer, value in _by_buffer(safe_value_map, "T.annotate_safe_value"):
        safe[buffer.name] = convert(value, buffer.dtype.held).value


def annotate_restrict_buffers(*buffers: Any) -> None:
    """Accepted and not needed: each launch finds out which of its tensors overlap."""


def annotate_host_mapped_buffers(*buffers: Any) -> None:
    """Accepted, with a remark: every tensor of a call must be on the kernel's device."""
    current("T.annotate_host_mapped_buffers").remark("these tensors too must be on the device, not in host memory")


def use_swizzle(panel_size: Any, order: str = "row", enable: bool = True) -> None:
    """Run the blocks in panels, so that neighbours in time share more of the cache."""
    launch = in_kernel("T.use_swizzle").launch
    if order not in ("row", "column", "col"):
        raise reject(f"the order of T.use_swizzle cannot be {describe(order)}", 'use "row" or "column"')
    if enable:
        panel = static_int(panel_size, "panel_size", 1)
        launch.options = launch.options.replace(panel=panel, panel_order="row" if order == "row" else "column")


def annotate_pass_configs(configs: Mapping[Any, Any]) -> None:
    """Pass configuration for this function, as `pass_configs` of `tilelang.jit`."""
    held = current("T.annotate_pass_configs").attributes.setdefault("pass_configs", {})
    held.update({str(getattr(key, "value", key)): value for key, value in configs.items()})


def annotate_compile_flags(flags: Any) -> None:
    """Flags for the device compiler, as `compile_flags` of `tilelang.jit`."""
    held = current("T.annotate_compile_flags").attributes.setdefault("compile_flags", [])
    held.extend([flags] if isinstance(flags, str) else map(str, flags))


def _budget(what: str, option: str, value: int) -> None:
    """Set an option of the kernel, and leave a statement at this line for the pass that may have to refuse it."""
    builder = in_kernel(what)
    builder.launch.options = builder.launch.options.replace(**{option: value})
    builder.emit(ir.ops.ASSUME.stmt(ir.expr(True), hint=option))


def annotate_min_blocks_per_sm(n: Any) -> None:
    """Keep to few enough registers that this many blocks fit on a multiprocessor."""
    _budget("T.annotate_min_blocks_per_sm", "min_blocks", static_int(n, "the block count", 1))


def annotate_l2_hit_ratio(l2_hit_ratio_map: Mapping[Any, float]) -> None:
    """Accepted, with a remark: no part of the L2 cache is set aside."""
    _by_buffer(l2_hit_ratio_map, "T.annotate_l2_hit_ratio")
    current("T.annotate_l2_hit_ratio").remark("T.annotate_l2_hit_ratio is ignored: the L2 cache is left to the device")


def _registers(count: Any) -> int:
    known = static_int(count, "a register count")
    if known % 8 or not 24 <= known <= 256:
        raise reject(f"a register count must be a multiple of 8 from 24 to 256, but is {known}")
    return known


def set_max_nreg(reg_count: Any, is_inc: Any) -> None:
    """Raise or lower the register budget of this warp group."""
    stmt = ir.ops.SET_MAX_REGISTERS.stmt(count=_registers(reg_count), increase=bool(is_inc))
    in_kernel("T.set_max_nreg").emit(stmt)


def inc_max_nreg(reg_count: Any) -> None:
    set_max_nreg(reg_count, True)


def dec_max_nreg(reg_count: Any) -> None:
    set_max_nreg(reg_count, False)


def annotate_producer_reg_dealloc(reg_count: Any = 24) -> None:
    """The registers that automatic producer warps keep."""
    _budget("T.annotate_producer_reg_dealloc", "producer_registers", _registers(reg_count))


def annotate_consumer_reg_alloc(reg_count: Any = 240) -> None:
    """The registers that the kernel's own warps take beside automatic producers."""
    _budget("T.annotate_consumer_reg_alloc", "consumer_registers", _registers(reg_count))


def disable_warp_group_reg_alloc() -> None:
    """Do not move registers between warp groups automatically."""
    launch = in_kernel("T.disable_warp_group_reg_alloc").launch
    launch.options = launch.options.replace(keep_registers=True)
