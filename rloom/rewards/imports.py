"""The user's own modules that a function imports: finding them without running them, and importing them from memory."""

import ast
import dis
import importlib.abc
import importlib.util
import inspect
import os
import pathlib
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

# These count as installed even in a checkout: rloom itself, and the large libraries that it runs on.
_LIBRARIES = {"rloom", "jobs", "actors", "cluster"}
_LIBRARIES |= {"torch", "transformers", "trl", "peft", "datasets", "deepspeed", "ray", "vllm", "numpy"}
_PYTHONS_FOLDERS = [sysconfig.get_path(key) for key in ("stdlib", "purelib", "platlib")]
_NEVER_RUN = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")


@dataclass(frozen=True)
class LocalModule:
    """A module that is not installed, as the coordinator read it."""

    path: Path
    source: bytes | None  # None for a package without `__init__.py`, whose path is its folder

    @property
    def is_package(self) -> bool:
        return self.source is None or self.path.stem == "__init__"


Modules = dict[str, LocalModule]  # by the name that imports each

_added_folders: list[str] = []  # those of reward files, which were put on `sys.path`
_imported: Modules = {}  # the version of each that this process has


def local_modules(function: str | Callable[..., Any]) -> Modules:
    """Find the local modules that a `file.py:name`, a `module:name` or a callable imports, directly or through others.

    Import statements count wherever they stand, and so does `import_module` with a literal name. The module of a
    `module:name` is among the results.
    """
    folders = [*(folder for folder in sys.path if folder not in _added_folders), str(Path.cwd())]  # as in Ray's workers
    if not isinstance(function, str):
        names = list(_used_by(function, set()))
    elif (place := function.rpartition(":")[0]).endswith(".py"):
        file = Path(place).expanduser().resolve()
        source = file.read_bytes() if file.is_file() else b""
        names, (before, after) = list(_imported_by(source, "")), _path_changes(source, file)
        folders = [*before, *folders, str(file.parent), *after]
    else:
        names = [place]
    PathFinder.invalidate_caches()  # or a file that is new within this second would be missed
    found: Modules = {}
    tried = set()
    while names:
        name, places = "", folders
        for part in names.pop().split("."):  # importing a module runs its packages too
            name = f"{name}.{part}" if name else part
            if (spec := _find(part, places)) is None or name in _LIBRARIES or name in sys.builtin_module_names:
                break
            places = list(spec.submodule_search_locations or ())
            if name not in tried:
                tried.add(name)
                path = Path(spec.origin or places[0])
                module = found[name] = LocalModule(path, path.read_bytes() if spec.origin else None)
                if module.source and path.suffix == ".py":
                    names += _imported_by(module.source, name if module.is_package else name.rpartition(".")[0])
    return dict(sorted(found.items()))


def unlisted_modules(names: Iterable[str], modules: Mapping[str, LocalModule]) -> list[str]:
    """List those of these imported modules that are local, although `local_modules` did not find them."""
    specs = (vars(sys.modules[name]).get("__spec__") for name in names if isinstance(sys.modules[name], ModuleType))
    local = (spec.name for spec in specs if spec and spec.has_location and _is_local(spec.origin))
    return sorted(name for name in local if name not in modules and name.partition(".")[0] not in _LIBRARIES)


def add_folder(folder: Path) -> None:
    """Let a file import from its own folder, in preference to the folders of files that were loaded earlier."""
    if str(folder) in sys.path and str(folder) not in _added_folders:
        return
    _added_folders[:] = dict.fromkeys([str(folder), *_added_folders])
    sys.path[:] = [*(entry for entry in sys.path if entry not in _added_folders), *_added_folders]


def serve(modules: Mapping[str, LocalModule]) -> bool:
    """Have imports of these modules run this text, in place of any that were served before and of the files on disk.

    If this process has another version of one, as a notebook may, all are imported anew. Returns whether that is so.
    """
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]
    if modules:
        sys.meta_path.insert(0, _Finder(modules))
    is_stale = any(_imported.get(name, module) != module for name, module in modules.items())
    if is_stale:
        for name in [name for name in sys.modules if name.partition(".")[0] in modules]:
            del sys.modules[name]
    _imported.update(modules)
    return is_stale


class _Finder(importlib.abc.MetaPathFinder):
    """The finder of the modules that are served from memory."""

    def __init__(self, modules: Mapping[str, LocalModule]) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (module := self._modules.get(name)) is None:
            return None
        # A node with its own copy elsewhere has the module's data files there too.
        on_node = None if module.path.exists() else PathFinder.find_spec(name, path)
        if module.source is None:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(module.path), *_folders_of(on_node)]
            return spec
        if module.path.suffix != ".py":  # a compiled extension
            return None
        file = on_node.origin if on_node and on_node.origin else str(module.path)
        folders = [str(Path(file).parent)] if module.is_package else None
        loader = _Loader(name, file, module.source)
        return importlib.util.spec_from_file_location(name, file, loader=loader, submodule_search_locations=folders)


class _Loader(SourceFileLoader):
    """A loader of a given text. It bypasses Python's bytecode cache, which misses an edit within a second."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._source)


def _folders_of(spec: ModuleSpec | None) -> list[str]:
    return list(spec.submodule_search_locations or ()) if spec else []


def _find(name: str, folders: list[str]) -> ModuleSpec | None:
    """Find a module by the last part of its name. Returns None if it is installed, or is no file or folder."""
    if not name or (spec := PathFinder.find_spec(name, folders)) is None:
        return None
    # A package without `__init__.py` would work its folders out again, from `sys.path`.
    spec.submodule_search_locations = [folder for folder in _folders_of(spec) if _is_local(folder)]
    if spec.origin is None:
        return spec if spec.submodule_search_locations else None
    return spec if _is_local(spec.origin) and Path(spec.origin).is_file() else None


def _is_local(place: str) -> bool:
    path = Path(place)
    is_standard = any(map(path.is_relative_to, _PYTHONS_FOLDERS))
    return not is_standard and {"site-packages", "dist-packages"}.isdisjoint(path.parts)


@lru_cache(maxsize=1024)
def _imported_by(source: bytes, package: str) -> tuple[str, ...]:
    """List the absolute names that a module of `package` may import. In `from a import b`, `a.b` may be a module."""
    nodes: list[ast.AST] = [_parsed(source)]
    names = []
    while nodes:
        node = nodes.pop()
        is_skipped = isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_RUN
        nodes += node.orelse if isinstance(node, ast.If) and is_skipped else ast.iter_child_nodes(node)
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                base = "." * node.level + (f"{node.module}." if node.module else "")
                names += [base + alias.name for alias in node.names]
            case ast.Call(args=[ast.Constant(value=str(name)), *_]):
                names += [name] * ast.unparse(node.func).endswith(("import_module", "__import__"))
    return tuple(_absolute(names, package))


def _path_changes(source: bytes, file: Path) -> tuple[list[str], list[str]]:
    """Return the folders that a file puts at the start of `sys.path`, and at its end.

    Only expressions over `__file__`, `pathlib` and `os.path` are worked out, and the variables that hold them.
    """
    known: dict[str, Any] = {"__file__": str(file), "__builtins__": {"str": str}, "Path": Path, "pathlib": pathlib}
    known["os"] = SimpleNamespace(path=os.path, pardir=os.pardir, getcwd=os.getcwd)
    assigned: dict[str, ast.expr] = {}

    def value_of(expression: ast.expr) -> Any:
        for name in [node.id for node in ast.walk(expression) if isinstance(node, ast.Name)]:
            if name in assigned:
                known[name] = value_of(assigned.pop(name))
        return eval(compile(ast.Expression(expression), file, "eval"), known)

    before: list[str] = []
    after: list[str] = []
    for node in ast.walk(_parsed(source)):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]):
                assigned[name] = node.value
            case ast.Call(args=[*_, folder]) if ast.unparse(node.func) in ("sys.path.insert", "sys.path.append"):
                with suppress(Exception):  # `unlisted_modules` finds what that folder holds
                    (before if len(node.args) == 2 else after).append(str(Path(value_of(folder)).resolve()))
    return before[::-1], after


def _parsed(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # importing it will say so
        return ast.Module([], [])


def _absolute(names: Iterable[str], package: str) -> Iterator[str]:
    for name in names:
        with suppress(ImportError):  # a relative import outside any package
            yield importlib.util.resolve_name(name, package)


def _used_by(value: Any, seen: set[int]) -> Iterator[str]:
    """Yield the names of the modules that a callable uses.

    The one that defines it is not among them: that is often the script with all of the run's settings.
    """
    if id(value) in seen:
        return
    seen.add(id(value))
    parts: list[Any] = []
    if isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        parts = [value.__func__, value.__self__]
    elif inspect.isfunction(value) and _is_local(value.__code__.co_filename):
        codes = [value.__code__]
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
        names = {name for code in codes for name in code.co_names}
        parts = [value.__globals__[name] for name in names if name in value.__globals__]
        parts += inspect.getclosurevars(value).nonlocals.values()
        steps = (step for code in codes for step in dis.get_instructions(code))
        modules = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
        modules += [part.__name__ for part in parts if isinstance(part, ModuleType)]
        # An attribute that the code reads may be a submodule.
        yield from (f"{module}.{name}" for module in modules for name in names)
        homes = (getattr(part, "__module__", None) for part in parts if not isinstance(part, ModuleType))
        yield from (home for home in homes if isinstance(home, str) and home not in (value.__module__, "__main__"))
    elif inspect.isclass(value):
        parts = [part for part in vars(value).values() if inspect.isfunction(part)]
    elif callable(value):
        parts = [type(value), *getattr(value, "__dict__", {}).values()]
    for part in parts:
        yield from _used_by(part, seen)
