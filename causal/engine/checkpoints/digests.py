"""Digests of values and functions, the same in any process and any version of Python.

A value is broken into parts, and those into parts, down to numbers and text. The hard case is the
user's function, such as a metric. Its parts are its source, without its name, comments or layout,
and every value that it can reach: defaults, closures, globals, and the members of the user's
modules and classes that it names. A library's function is known by its name, so that an upgrade
keeps the work.

Digests are stored in checkpoints, so the parts and their order must never change.
"""

from __future__ import annotations

import ast
import dis
import functools
import hashlib
import inspect
import linecache
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from causal.hooks.lowlevel.sharding import whole
from causal.hooks.lowlevel.sharding.unsharded import unsharded_attributes
from causal.hooks.lowlevel.weights_digest import bytes_of

_LIBRARIES = ("torch", "numpy", "scipy", "pandas", "transformers", "causal")
# These bytecode instructions do nothing, and differ between versions of Python.
_FILLER = ("NOP", "RESUME", "CACHE", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN")
# A decorator leaves these attributes on its wrapper.
_BOOKKEEPING = (*functools.WRAPPER_ASSIGNMENTS, "cache_parameters")
# Every torch module has these attributes, such as its tables of parameters and hooks.
MODULE_STATE = set(vars(nn.Module()))


class Digester:
    """Digests data by its content, and a function by its source and the values that it uses."""

    def __init__(self) -> None:
        # Each object is kept beside its digest, so that its id is not reused.
        self._seen: dict[int, tuple[object, str]] = {}

    def __call__(self, value: object) -> str:
        if value is None or isinstance(value, str | bytes | int | float | np.generic | range):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, "cycle")  # This stands for the value inside itself.
            sha = hashlib.sha256()
            for piece in self._bytes(value):
                sha.update(piece)
            self._seen[id(value)] = (value, sha.hexdigest()[:32])
        _, digest = self._seen[id(value)]
        return digest

    def _bytes(self, value: object) -> Iterator[bytes | memoryview]:
        """Yields a tensor's own bytes, or for any other value the digests of its parts."""
        if isinstance(value, Tensor):
            yield f"{value.dtype}{value.shape}".encode()
            yield from bytes_of(whole(value).detach().to_dense())
        else:
            yield "\0".join(map(self, self.parts(value))).encode(errors="surrogatepass")

    def parts(self, value: object) -> Iterable[object]:
        """Returns the values that between them fix this one."""
        if isinstance(value, Image.Image):
            return [np.asarray(value)]
        if isinstance(value, np.ndarray):
            return [value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
        if isinstance(value, Mapping):
            return sorted(self(item) for item in value.items())
        if isinstance(value, set | frozenset):
            return sorted(map(self, value))
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, nn.Module):
            submodules = [self._code_and_settings(module) for module in value.modules()]
            return [submodules, value.state_dict()]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__, members_used(value.__self__, value.__func__)]
        if callable(value) or isinstance(value, types.CodeType | types.ModuleType):
            return self.parts_of_code(value)
        return self.parts_of_instance(value)

    def _code_and_settings(self, module: nn.Module) -> tuple[object, ...]:
        """Returns the parts of one torch module, without its weights and children."""
        forward = type(module).forward
        members = members_used(module, forward) | self.class_attributes(type(module))
        attributes = unsharded_attributes(module)
        settings = {name: value for name, value in attributes.items() if name not in MODULE_STATE}
        return forward, members, settings

    def parts_of_code(self, value: object) -> list[object]:
        """Returns the parts of a callable, a code object or a Python module."""
        if isinstance(value, types.CodeType):
            return [_normalised_source(value) or _instructions(value)]
        if isinstance(value, type | types.ModuleType):
            return [value.__name__, self.class_attributes(value)]
        if isinstance(value, types.BuiltinFunctionType):
            return [value.__name__, value.__self__]
        attributes = {
            name: attribute
            for name, attribute in getattr(value, "__dict__", {}).items()
            if name not in _BOOKKEEPING
        }
        if isinstance(value, types.FunctionType):
            return [*_parts_of_function(value), attributes]
        # What is left is an instance with a `__call__`.
        is_the_users = belongs_to_user(type(value))
        # A library's named callable, such as a NumPy ufunc, is known by its name.
        if hasattr(value, "__name__") and not is_the_users:
            return [value.__name__, attributes]
        call = type(value).__call__
        method = call if is_the_users else None
        return [method, members_used(value, call), *self.parts_of_instance(value)]

    def parts_of_instance(self, value: Any) -> list[object]:
        """Returns the parts of any other object: a table's values, or else its attributes."""
        if hasattr(type(value), "to_numpy"):
            return [value.to_numpy(), [list(axis) for axis in getattr(value, "axes", ())]]
        if is_dataclass(value) and not belongs_to_user(type(value)):
            return [{field.name: getattr(value, field.name) for field in fields(value)}]
        return [type(value).__name__, attributes_of(value), self.class_attributes(type(value))]

    def class_attributes(self, owner: type | types.ModuleType) -> dict[str, object]:
        """Returns the constants and methods of a class that the user wrote, as any may be used."""
        attributes: dict[str, object] = {}
        if isinstance(owner, type):
            for base in filter(_is_written_by_user, reversed(owner.__mro__)):
                attributes |= vars(base)
        return {
            name: _underlying_function(member)
            for name, member in sorted(attributes.items())
            # `_abc_impl` is the cache that Python keeps on an abstract class and its subclasses.
            if not name.endswith("__") and name != "_abc_impl"
        }


def _parts_of_function(function: types.FunctionType) -> list[object]:
    """Returns a Python function's code, or a library function's name, and the values it reaches."""
    captured = captured_values(function)
    if is_library_function(function):
        return [function.__name__, captured]
    namespace = function.__globals__
    names = sorted(names_used(function.__code__))
    globals_used = {name: namespace[name] for name in names if name in namespace}
    members_by_owner = []
    for owner in (*globals_used.values(), *captured):
        members = members_used(owner, function)
        members_by_owner.append(
            {name: value for name, value in members.items() if value is not None}
        )
    defaults = [function.__defaults__, function.__kwdefaults__]
    return [function.__code__, defaults, captured, globals_used, members_by_owner]


def captured_values(function: types.FunctionType) -> list[object]:
    """Returns the values in a function's closure."""
    return [cell.cell_contents for cell in function.__closure__ or ()]


def _underlying_function(member: object) -> object:
    """Returns the function inside a property, class method or static method, or else the member."""
    if isinstance(member, property):
        return member.fget
    return getattr(member, "__func__", member)


def attributes_of(value: object) -> dict[str, object] | str:
    """Returns an instance's attributes, or its `repr` if it has none.

    Private attributes and slots count only in the user's classes.
    """
    attributes = dict(getattr(value, "__dict__", {}))
    if belongs_to_user(type(value)):
        slots = inspect.getmembers_static(type(value), inspect.ismemberdescriptor)
        attributes |= {name: getattr(value, name, None) for name, _ in slots}
    else:
        attributes = {name: item for name, item in attributes.items() if not name.startswith("_")}
        # A model's config has this entry only if the model was loaded for several processes.
        if attributes.get("distributed_config") is not None:
            del attributes["distributed_config"]
    # An address in a default repr would differ from one process to the next.
    return attributes or repr(value).partition(" at 0x")[0]


def members_used(owner: object, function: Callable[..., object]) -> dict[str, object]:
    """Returns what each name in a function means in one of the user's modules or classes.

    A name that it lacks maps to `None`. In a class, the methods that are found are searched too.
    """
    namespace = owner if isinstance(owner, type | types.ModuleType) else type(owner)
    if not belongs_to_user(namespace):
        return {}
    members: dict[str, object] = {}
    to_search: list[object] = [function]
    while to_search:
        code = getattr(to_search.pop(), "__code__", None)
        if code is None:
            continue
        for name in set(names_used(code)) - members.keys():
            member = inspect.getattr_static(namespace, name, None)
            if isinstance(member, property):
                member = member.fget
            members[name] = getattr(member, "__func__", member)
            if isinstance(namespace, type):
                to_search.append(members[name])
    return dict(sorted(members.items()))


def is_library_function(function: types.FunctionType) -> bool:
    return _is_library(function.__module__ or "")


def belongs_to_user(owner: type | types.ModuleType) -> bool:
    """Whether a class or module is from outside the standard library and `_LIBRARIES`."""
    module_name = owner.__name__ if isinstance(owner, types.ModuleType) else owner.__module__
    return not _is_library(module_name)


def _is_library(module_name: str) -> bool:
    package, _, _ = module_name.partition(".")
    return package in _LIBRARIES or package in sys.stdlib_module_names


def _is_written_by_user(owner: type) -> bool:
    """Whether a class is from no installed package at all. An upgrade should keep the work."""
    path = getattr(sys.modules.get(owner.__module__), "__file__", None) or ""
    # Installed packages lie in `site-packages` or `dist-packages`.
    return belongs_to_user(owner) and "-packages" not in path


def names_used(code: types.CodeType) -> Iterator[str]:
    """Yields the names of the globals and attributes in some code, and in its inner functions."""
    return (name for inner in _with_inner_code(code) for name in inner.co_names)


def _with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields a code object, and those of the functions inside it at any depth."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner_code(constant)


def _instructions(code: types.CodeType) -> list[tuple[str, object]]:
    """Returns the bytecode as operations and their arguments, without line numbers or filler."""
    instructions: list[tuple[str, object]] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in _FILLER:
            continue
        argument = instruction.argval
        if isinstance(argument, types.CodeType):
            argument = _instructions(argument)
        instructions.append((instruction.opname, argument))
    return instructions


def _normalised_source(code: types.CodeType) -> str | None:
    """Returns a function's source without its name, decorators, docstring, comments or layout.

    Returns `None` if the source cannot be found, or if the file has changed since it was run.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("".join(linecache.getlines(code.co_filename)))
            compiled_file = compile(tree, code.co_filename, "exec", dont_inherit=True)
    except SyntaxError:
        return None
    on_same_line = (
        inner
        for inner in _with_inner_code(compiled_file)
        if inner.co_firstlineno == code.co_firstlineno
    )
    if _instructions(code) not in map(_instructions, on_same_line):
        return None
    definition = _definition_of(code, tree)
    if definition is None:
        return None
    if isinstance(definition, ast.FunctionDef):
        definition.name = "function"
        definition.decorator_list = []
        if ast.get_docstring(definition) is not None:
            definition.body = definition.body[1:] or [ast.Pass()]
    return ast.unparse(definition)


def _definition_of(code: types.CodeType, tree: ast.AST) -> ast.FunctionDef | ast.Lambda | None:
    """Returns the `def` or `lambda` that some code was compiled from, if just one fits."""
    # These are the places in the file where the code's instructions end.
    ends = [(line, column) for _, line, _, column in code.co_positions() if line and column]
    if not ends:
        return None
    matches = []
    for node in ast.walk(tree):
        if not isinstance(node, ast.FunctionDef | ast.Lambda):
            continue
        name = getattr(node, "name", "<lambda>")
        first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        if name != code.co_name or first_line != code.co_firstlineno:
            continue
        # Several lambdas may share a line, so the code's last instruction must end in this one.
        if (node.lineno, node.col_offset) < max(ends) <= (node.end_lineno, node.end_col_offset):
            matches.append(node)
    return matches[0] if len(matches) == 1 else None
