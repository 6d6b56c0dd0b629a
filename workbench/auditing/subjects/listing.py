"""Lists the functions or kernels that a file offers as samplers, without running any of it."""

import ast
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from workbench.auditing.subjects.kernel.arguments import LaunchShape, guess_kernel
from workbench.core.errors import InputError
from workbench.core.files import user_path
from workbench.cuda.source.compiler import Source, emulated_architecture, preprocess
from workbench.cuda.source.program import Outline
from workbench.formats.text import read_text
from workbench.samplers.catalogue import MAX_SOURCE_BYTES
from workbench.samplers.loading import KERNEL_LIBRARIES

_Function = ast.FunctionDef | ast.Lambda
_ANY_SHAPE = LaunchShape(2, 5, 3)


class Listing(NamedTuple):
    """What can follow the colon in `file:name`."""

    labels: dict[str, str]
    """By name: how a menu shows it."""
    obvious: str = ""
    """The one that the user must mean, if there is one."""


def list_kernels(path: Path, include: str = "", define: str = "") -> Listing:
    """Lists a CUDA file's kernels, with those that its headers and macros bring."""
    try:
        folders = [user_path(folder).absolute() for folder in shlex.split(include)]
        defines = list(map(_ANY_SHAPE.fill, shlex.split(define)))
    except ValueError as error:
        raise InputError(f"{error}.") from error
    source = Source(str(path), read_text(path, MAX_SOURCE_BYTES), (path.parent, *folders))
    outline = Outline(preprocess(source, defines, emulated_architecture(source)).text)
    if not outline.kernels:
        raise InputError(f"{path.name} has no __global__ function.")
    names = [kernel.namespace + kernel.name for kernel in outline.kernels]
    return Listing({name: name for name in names}, _named(names, guess_kernel(outline)))


def _named(names: list[str], last_part: str) -> str:
    return next((name for name in names if name.split("::")[-1] == last_part), "")


def list_functions(path: Path) -> Listing:
    """Lists what `load_function` may take from a Python file: first all that is surely callable."""
    text = read_text(path, MAX_SOURCE_BYTES)
    try:
        module = ast.parse(text)
    except SyntaxError as error:
        raise InputError(
            f"SyntaxError in {path.name}, line {error.lineno}: {error.msg}."
        ) from error
    except (RecursionError, MemoryError) as error:
        raise InputError(f"{path.name} is nested too deeply to be read.") from error
    names = _Names(path.parent)
    for statement in _run_on_import(module.body):
        names.read(statement)
    if not (labels := names.sure | names.unsure):
        advice = " To use a class, make an instance of it there." * bool(names.classes)
        advice += " Add one that launches its kernel." * bool(names.kernels)
        raise InputError(f"{path.name} has no function that takes an argument.{advice}")
    if hosts := names.outermost_launchers():
        return Listing(
            {name: labels[name] for name in hosts} | labels, hosts[0] * (len(hosts) == 1)
        )
    return Listing(labels, next(iter(labels)) if len(labels) == len(names.sure) == 1 else "")


class _Names:
    """The callables of one module, gathered a statement at a time, each with its label."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.sure: dict[str, str] = {}
        self.unsure: dict[str, str] = {}
        """Those whose value only running the file would tell."""
        self.classes: dict[str, dict[str, ast.FunctionDef]] = {}
        """Each class's methods, with those that it inherits within the file."""
        self.kernels: set[str] = set()
        """Kernels, and all else that a library of kernels has made. None is a sampler."""
        self._imported: dict[str, str] = {}
        self._mentions: dict[str, set[str]] = {}
        """The names that each function at the top level uses."""

    def outermost_launchers(self) -> list[str]:
        """Returns the functions that reach a kernel, less those that another of them uses."""
        reaching = set(self.kernels)
        while more := {n for n, used in self._mentions.items() if used & reaching} - reaching:
            reaching |= more
        found = [name for name in self._mentions if name in reaching and name in self.sure]
        return [n for n in found if not any(n in self._mentions[other] for other in found)]

    def read(self, statement: ast.AST) -> None:
        self._note_imports(statement)
        match statement:
            case ast.FunctionDef() if any(map(self._is_a_kernels, statement.decorator_list)):
                self.kernels.add(statement.name)
            case ast.FunctionDef(name=name):
                self._add_function(name, statement)
                used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
                self._mentions[name] = used - {name}
            case ast.ClassDef():
                self._add_class(statement)
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    if isinstance(target, ast.Name):
                        self._add_assigned(target.id, value)
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                self._add_assigned(name, value)
            case ast.ImportFrom(module=str(module), names=imported, level=0):
                if (self._folder / f"{module.replace('.', '/')}.py").is_file():
                    for alias in imported:
                        self._add_unsure(alias.asname or alias.name, f"from {module}")

    def _note_imports(self, statement: ast.AST) -> None:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            origin = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
            for alias in statement.names:
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                self._imported[alias.asname or name] = origin + name

    def _is_a_kernels(self, node: ast.expr) -> bool:
        """Whether it comes from a library of kernels, as `cuda.jit(device=True)` does."""
        path = ""
        while isinstance(node, ast.Call | ast.Attribute):
            path = f"{node.attr}.{path}" if isinstance(node, ast.Attribute) else path
            node = node.value if isinstance(node, ast.Attribute) else node.func
        root = _last_name(node)
        whole = f"{self._imported.get(root)}.{path}"
        return root in self.kernels or whole.startswith(KERNEL_LIBRARIES)

    def _add_function(self, name: str, function: _Function, bound: bool = False) -> None:
        given = function.args
        parameters = [each.arg for each in (*given.posonlyargs, *given.args)][bound:]
        parameters += [f"*{given.vararg.arg}"] if given.vararg else []
        if parameters:
            self.sure[name] = f"{name}({', '.join(parameters)})"

    def _add_unsure(self, name: str, origin: str) -> None:
        if name.isidentifier() and not name.isupper():
            self.unsure[name] = f"{name} ({origin})"

    def _add_class(self, found: ast.ClassDef) -> None:
        methods: dict[str, ast.FunctionDef] = {}
        for base in reversed(found.bases):
            methods |= self.classes.get(_last_name(base), {})
        methods |= {each.name: each for each in found.body if isinstance(each, ast.FunctionDef)}
        self.classes[found.name] = methods
        for name, method in methods.items():
            if _decorators(method) & {"staticmethod", "classmethod"}:
                self._add_method(f"{found.name}.{name}", method)

    def _add_method(self, name: str, method: ast.FunctionDef) -> None:
        if not name.rpartition(".")[2].startswith("_") or "." not in name:
            self._add_function(name, method, bound="staticmethod" not in _decorators(method))

    def _add_assigned(self, name: str, value: ast.expr) -> None:
        match value:
            case _ if self._is_a_kernels(value):
                self.kernels.add(name)
            case ast.Lambda():
                self._add_function(name, value)
            case ast.Call() if methods := self.classes.get(_last_name(_maker(value))):
                for method_name, method in methods.items():
                    is_the_call = method_name in ("__call__", "forward")
                    self._add_method(name if is_the_call else f"{name}.{method_name}", method)
            case ast.Name(id=other) if other in self.sure:
                self.sure[name] = name + self.sure[other].removeprefix(other)
            case ast.Call(func=maker):
                self._add_unsure(name, f"made by {_last_name(maker) or 'a call'}")
            case ast.Name() | ast.Attribute() | ast.Subscript() | ast.IfExp():
                self._add_unsure(name, "assigned")


def _run_on_import(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yields a module's statements, also inside `if`, `try` and `with`, but not its main block."""
    for node in nodes:
        match node:
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()])):
                yield from _run_on_import(node.orelse)
            case ast.If() | ast.Try() | ast.ExceptHandler() | ast.With():
                yield from _run_on_import(ast.iter_child_nodes(node))
            case _:
                yield node


def _maker(call: ast.Call) -> ast.expr:
    """Returns what is called first in a chain such as `Policy().to(device).eval()`."""
    while isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Call):
        call = call.func.value
    return call.func


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _decorators(function: ast.FunctionDef) -> set[str]:
    return set(map(_last_name, function.decorator_list))
