"""Plants one bug at a time in the source of a library kernel."""

import ast
import copy
import inspect
import sys
from dataclasses import dataclass

OTHER_OPERATOR = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.FloorDiv: ast.Mod, ast.Mod: ast.FloorDiv, ast.Div: ast.Mult}
OTHER_COMPARISON = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Eq: ast.NotEq}
OTHER_FUNCTION = {
    "reduce_absmax": "reduce_max", "reduce_max": "reduce_min", "reduce_sum": "reduce_max", "exp2": "exp", "exp": "exp2",
    "log2": "log", "rsqrt": "sqrt", "min": "max", "max": "min",
}  # fmt: skip
OTHER_NAME = {
    "block_M": "block_N", "block_N": "block_M", "block_K": "block_N", "bx": "by", "by": "bx", "i": "j", "j": "i",
    "h": "b", "b": "h", "peak": "total", "total": "peak",
}  # fmt: skip
NARROWER = {"float32": ("bfloat16", "float16"), "int32": ("int8",)}
#: Calls that only make a kernel fast, and keywords that do.
HINTS = {"use_swizzle", "annotate_min_blocks_per_sm", "num_stages", "threads", "policy"}


@dataclass(frozen=True)
class Mutant:
    kernel: str  #: Its name in the catalogue.
    kind: str
    change: str
    source: str  #: A module that ends with the name of the kernel's factory.

    def __str__(self):
        return f"{self.kernel}, {self.kind}: {self.change}"


def module_of(factory):
    """The factory's module, without the other kernels and the helpers that only they use."""
    tree = ast.parse(inspect.getsource(sys.modules[factory.func.__module__]))
    (own,) = [each for each in tree.body if getattr(each, "name", None) == factory.__name__]
    used = {each.id for each in ast.walk(own) if isinstance(each, ast.Name)} | {factory.__name__}
    kept = [each for each in tree.body[1:] if not isinstance(each, ast.FunctionDef) or each.name in used]
    for each in kept:
        if isinstance(each, ast.ImportFrom) and each.level:
            each.module, each.level = f"{factory.func.__module__.rpartition('.')[0]}.{each.module}", 0
    return ast.Module([*kept, ast.Expr(ast.Name(factory.__name__))], [])


def mutants(name, factory):
    """Every mutant of a kernel, in the order of its source."""
    module = module_of(factory)
    for holder, field, index, node in list(places(module)):
        for kind, changed in changes(node, holder):
            put(holder, field, index, changed)
            source = ast.unparse(module)
            put(holder, field, index, node)
            yield Mutant(name, kind, f"line {node.lineno}, `{brief(node)}` becomes `{brief(changed)}`", source)


def brief(node):
    return " ".join(ast.unparse(node).split())[:70]


def put(holder, field, index, node):
    if index is None:
        setattr(holder, field, node)
    else:
        getattr(holder, field)[index] = node


def called(node):
    return node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else ""


def places(holder, is_inside=False):
    """The statements and expressions in the bodies of functions, with where each is held."""
    for field, value in ast.iter_fields(holder):
        if isinstance(holder, ast.FunctionDef) and field != "body":
            continue
        for index, node in enumerate(value) if isinstance(value, list) else [(None, value)]:
            is_shape = called(holder).startswith("alloc_") and (field, index) == ("args", 0)
            if not isinstance(node, ast.AST) or isinstance(node, ast.Raise) or is_shape:
                continue
            if called(node) in HINTS or (isinstance(node, ast.keyword) and node.arg in HINTS):
                continue
            if is_inside and isinstance(node, ast.stmt | ast.expr):
                yield holder, field, index, node
            yield from places(node, is_inside or isinstance(node, ast.FunctionDef))


def but(node, **fields):
    twin = copy.copy(node)
    vars(twin).update(fields)
    return twin


def plus(node, amount):
    return ast.BinOp(node, ast.Add() if amount > 0 else ast.Sub(), ast.Constant(abs(amount)))


def changes(node, holder):
    """Each kind of bug that fits a node, with what the node becomes."""
    name = called(node)
    match node:
        case ast.Expr(value=ast.Call() as call) if called(call) not in HINTS:
            yield "dropped clear" if called(call) in ("clear", "fill") else "dropped step", ast.Pass()
        case ast.For(body=[ast.AugAssign() | ast.Assign()]):
            yield "dropped rescale" if isinstance(node.body[0], ast.AugAssign) else "dropped step", ast.Pass()
        case ast.If(orelse=[]):
            yield (
                "dropped mask",
                ast.Pass() if isinstance(node.body[0], ast.For) else but(node, test=ast.Constant(True)),
            )
        case ast.AugAssign(op=ast.Add()):
            yield "wrong operator", ast.copy_location(ast.Assign([node.target], node.value), node)
        case ast.AugAssign() | ast.Assign(targets=[ast.Subscript()]):
            yield "scale 3% off", but(node, value=ast.BinOp(node.value, ast.Mult(), ast.Constant(1.03)))
        case ast.Call() if name in ("ceildiv", "cdiv"):
            yield "dropped tail", ast.BinOp(node.args[0], ast.FloorDiv(), node.args[1])
        case ast.Call() if name == "if_then_else":
            yield "dropped mask", node.args[1]
        case ast.Call() if name in OTHER_FUNCTION:
            yield "wrong operator", but(node, func=but(node.func, attr=OTHER_FUNCTION[name]))
        case ast.Call() if name in ("Parallel", "serial", "Pipelined", "unroll"):
            yield "off by one", but(node, args=[*node.args[:-1], plus(node.args[-1], -1)])
        case ast.Subscript(slice=ast.Tuple(elts=[*first, a, b])):
            yield "swapped indices", but(node, slice=ast.Tuple([*first, b, a]))
            yield "off by one", but(node, slice=ast.Tuple([*first, plus(a, 1), b]))
        case ast.Compare(ops=[operator]) if type(operator) in OTHER_COMPARISON:
            yield "off by one", but(node, ops=[OTHER_COMPARISON[type(operator)]()])
        case ast.BinOp(op=ast.LShift() | ast.RShift() | ast.BitAnd() | ast.Pow()):
            yield "wrong shift", but(node, right=plus(node.right, 1))
            yield "wrong shift", but(node, right=ast.BinOp(node.right, ast.FloorDiv(), ast.Constant(2)))
        case ast.BinOp(op=ast.Mult()):
            yield "dropped rescale", node.left
        case ast.BinOp() if type(node.op) in OTHER_OPERATOR:
            yield "wrong operator", but(node, op=OTHER_OPERATOR[type(node.op)]())
            if isinstance(node.op, ast.Div):
                yield "off by one", but(node, right=plus(node.right, -1))
        case ast.Name(ctx=ast.Load()) if node.id in OTHER_NAME and isinstance(
            holder, ast.BinOp | ast.Subscript | ast.Tuple
        ):
            yield "swapped indices", ast.Name(OTHER_NAME[node.id])
        case ast.Constant(value=bool()):
            yield (
                "dropped clear" if getattr(holder, "arg", "").startswith("clear") else "swapped indices",
                ast.Constant(not node.value),
            )
        case ast.Constant(value=int() | float()):
            yield "off by one", ast.Constant(node.value + 1)
        case ast.Constant(value=str()) if called(holder).startswith(("alloc_", "cast")):
            yield from (("wrong dtype", ast.Constant(dtype)) for dtype in NARROWER.get(node.value, ()))
