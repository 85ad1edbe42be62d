"""A library kernel's Python, as a tree to edit. What a statement touches is read from its text, not by the compiler."""

import ast
import copy
import dataclasses
import functools
import inspect
import linecache
import sys
import zlib

#: For each operation, the position of the one operand that it writes. Any other call may write all of its operands.
_WRITTEN = {"copy": 1, "gemm": 2, "clear": 0, "fill": 0, "cumsum": 0, "atomic_add": 0, "im2col": 1, "reduce": 1}


def names_in(*nodes):
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def operation(node):
    """The name of the function that a statement or an expression calls, without `T.`; or "" if it is not a call."""
    call = getattr(node, "value", None) if isinstance(node, ast.stmt) else node
    return ast.unparse(call.func).removeprefix("T.") if isinstance(call, ast.Call) else ""


def _base(node):
    return _base(node.value) if isinstance(node, ast.Subscript) else node


def written(statement):
    """The buffers that a statement may write, and the names that it binds."""
    targets = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Assign):
            targets += node.targets
        elif isinstance(node, ast.AugAssign):
            targets.append(node.target)
        elif isinstance(node, ast.Expr) and (name := operation(node)):
            position = _WRITTEN.get("reduce" if name.startswith("reduce_") else name)
            targets += node.value.args if position is None else [node.value.args[position]]
    return names_in(*map(_base, targets))


def are_independent(first, second):
    """It holds as long as a kernel does not reach one buffer under two names, which none of the library does."""
    return not (written(first) & names_in(second) or written(second) & names_in(first))


def rename(node, names):
    for each in ast.walk(node):
        if isinstance(each, ast.Name):
            each.id = names.get(each.id, each.id)
        elif isinstance(each, ast.arg):
            each.arg = names.get(each.arg, each.arg)


@functools.cache
def _parsed(module):
    return ast.parse(inspect.getsource(sys.modules[module]))


class Source:
    """A fresh copy of an entry's factory, and of the macros that it calls."""

    def __init__(self, entry):
        self.entry = entry
        functions = [node for node in _parsed(entry.factory.__module__).body if isinstance(node, ast.FunctionDef)]
        self.factory = copy.deepcopy(next(node for node in functions if node.name == entry.factory.__name__))
        self.macros = [
            copy.deepcopy(node) for node in functions if node.decorator_list and node.name in names_in(self.factory)
        ]
        self.macros = [node for node in self.macros if node.name != self.factory.name]
        self.kernel = next(node for node in self.factory.body if isinstance(node, ast.FunctionDef))

    def blocks(self):
        """Every list of statements that runs on the device."""
        launches = [node for node in self.kernel.body if isinstance(node, ast.With)]
        nodes = (node for root in (*launches, *self.macros) for node in ast.walk(root))
        lists = (getattr(node, arm, None) for node in nodes for arm in ("body", "orelse"))
        return [each for each in lists if isinstance(each, list) and each]

    def allocations(self, *scopes):
        """The block and the statement that allocate each buffer of these scopes, by its name."""
        wanted = {f"alloc_{scope}" for scope in scopes}
        pairs = ((block, each) for block in self.blocks() for each in block if operation(each) in wanted)
        return {each.targets[0].id: (block, each) for block, each in pairs}

    def buffers(self):
        """The kernel's own: its tensors and its tiles."""
        tiles = self.allocations("shared", "fragment", "local").keys() & names_in(self.kernel)
        return [*(each.arg for each in self.kernel.args.args), *sorted(tiles)]

    def text(self):
        return "\n\n".join(map(ast.unparse, (*self.macros, self.factory))) + "\n"

    def as_entry(self):
        text = self.text()
        filename = f"<variation {zlib.crc32(text.encode()):08x}>"
        linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
        module = dict(vars(sys.modules[self.entry.factory.__module__]))
        exec(compile(text, filename, "exec"), module)
        return dataclasses.replace(self.entry, factory=module[self.factory.name])
