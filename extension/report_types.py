"""Writes `src/report.ts` from `workbench/schema.py`. The build and the linter run it first."""

import ast
import json
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).parent
NAMES = {"int": "number", "float": "number", "str": "string", "bool": "boolean", "Any": "unknown"}
GENERICS = {"list": "Array<{}>", "Sequence": "Array<{}>", "dict": "Record<{}, {}>", "NotRequired": "{}"}


def translated(node: ast.expr) -> str:
    match node:
        case ast.Constant(value):
            return json.dumps(value)
        case ast.Name(name):
            return NAMES.get(name, name)
        case ast.BinOp(left, ast.BitOr(), right):
            return f"{translated(left)} | {translated(right)}"
        case ast.Subscript(ast.Name(name), inside) if name == "Literal" or name in GENERICS:
            parts = map(translated, inside.elts if isinstance(inside, ast.Tuple) else [inside])
            return " | ".join(parts) if name == "Literal" else GENERICS[name].format(*parts)
    raise TypeError(f"schema.py, line {node.lineno}: {ast.unparse(node)} has no form in TypeScript")


def declarations(module: ast.Module) -> Iterator[str]:
    for node in module.body:
        match node:
            case ast.Assign([ast.Name(name)], value):
                yield f"export {'const' if name.isupper() else 'type'} {name} = {translated(value)};"
            case ast.ClassDef(name, keywords=keywords):
                yield f"export interface {name} {{"
                for field in (each for each in node.body if isinstance(each, ast.AnnAssign)):
                    is_optional = "total=False" in map(ast.unparse, keywords) or "NotRequired[" in ast.unparse(field)
                    yield f"  {ast.unparse(field.target)}{'?' * is_optional}: {translated(field.annotation)};"
                yield "}"


if __name__ == "__main__":
    schema = ast.parse((HERE.parent / "workbench" / "schema.py").read_text(encoding="utf-8"))
    lines = ["// Made from workbench/schema.py, which says what each field means.", *declarations(schema), ""]
    (HERE / "src" / "report.ts").write_text("\n".join(lines), encoding="utf-8")
