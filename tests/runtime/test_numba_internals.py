"""Numba's private names are confined to one module."""

import ast
from pathlib import Path

import stagewise

PUBLIC_MODULES = {"numba", "numba.extending", "numba.types"}
PRIVATE_ATTRIBUTES = {"_cache", "_numba_type_", "_codegen", "targetctx", "typingctx"}


def find_private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if is_private(alias.name, ""))
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names if is_private(node.module or "", alias.name))
        elif isinstance(node, ast.Attribute) and (
            node.attr in PRIVATE_ATTRIBUTES or is_private(getattr(node.value, "id", ""), node.attr)
        ):
            yield node.attr


def is_private(module, name):
    if module.split(".")[0] != "numba" or name == "__version__":
        return False
    return module not in PUBLIC_MODULES or name.startswith("_") or name in {"core", "np", "cpython"}


def test_only_numba_internals_uses_private_names():
    paths = Path(stagewise.__file__).parent.rglob("*.py")
    users = {path.name for path in paths if any(find_private_names(path.read_text(encoding="utf-8")))}
    assert users == {"numba_internals.py"}
