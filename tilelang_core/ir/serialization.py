"""A program as JSON, with its lines."""

from __future__ import annotations

import json

import tvm_ffi
from tvm_ffi import serialization

from .nodes import PrimFunc


def to_json(func: PrimFunc) -> str:
    return str(serialization.to_json_graph_str(func))


def from_json(text: str) -> PrimFunc:
    """Python parses the text, because TVM's parser refuses a subnormal float64."""
    return tvm_ffi.get_global_func("ffi.FromJSONGraph")(json.loads(text))
