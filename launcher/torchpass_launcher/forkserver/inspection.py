"""Reads the script and the user's modules to learn which imports may be done ahead of it."""

import ast
import os
import sys
import warnings
from collections.abc import Iterator
from importlib.util import resolve_name

from torchpass_launcher.forkserver.sources import Source, find_chain, is_installed
from torchpass_launcher.forkserver.variables import READ_LATE

# Installed packages are too large to read. These are known to leave torch's settings alone.
INERT_PACKAGES = {
    "PIL",
    "click",
    "einops",
    "filelock",
    "msgspec",
    "numpy",
    "packaging",
    "psutil",
    "rich",
    "safetensors",
    "torchaudio",
    "torchdata",
    "torchvision",
    "tqdm",
    "typing_extensions",
    "yaml",
}
MOST_FILES = 200
ENVIRONMENTS = {"environ", "environb"}
READING_METHODS = {"get", "copy", "items", "keys", "values"}
READING_FUNCTIONS = {"dict", "len", "list", "print", "set", "sorted"}

# These change the process, or run code that cannot be followed.
RISKY_NAMES = {
    "CDLL",
    "LoadLibrary",
    "__import__",
    "addsitedir",
    "chdir",
    "dictConfig",
    "exec_module",
    "fileConfig",
    "import_module",
    "putenv",
    "redirect_stderr",
    "run_module",
    "run_path",
    "sched_setaffinity",
    "cpu_affinity",
    "setLoggerClass",
    "setdlopenflags",
    "setenv",
    "setrlimit",
    "unsetenv",
}
RISKY_BUILTINS = {"exec", "eval"}
IMPORT_MACHINERY = {"path", "modules", "meta_path"}


class Inspection:
    """Follows imports in the order in which they run, noting what happens before and after `import torch`."""

    def __init__(self, entry: list[Source], first_directory: str | None, torch_is_imported: bool) -> None:
        self.hazard_before_torch: str | None = None
        self.hazard_after_torch: str | None = None
        self.uses_torch = torch_is_imported
        self._first_directory = first_directory
        self._own_package = entry[0].name
        self._imports_torch: dict[tuple[str, bool], bool] = {}
        self._versions: dict[str, int | None] = {}
        try:
            for source in entry:
                torch_is_imported = self._read(source, torch_is_imported)
        except RecursionError:
            self._note("the script is nested too deeply to inspect", torch_is_imported=False)

    def is_stale(self) -> bool:
        return any(_version(path) != version for path, version in self._versions.items())

    def _read(self, source: Source, torch_is_imported: bool) -> bool:
        """Whether torch is certain to have been imported once the module has run."""
        path = source.path
        if path is None or self.hazard_before_torch or (torch_is_imported and self.hazard_after_torch):
            return torch_is_imported
        key = (path, torch_is_imported)
        if key in self._imports_torch:
            return self._imports_torch[key]
        self._imports_torch[key] = torch_is_imported
        self._versions[path] = _version(path)
        tree = _parse(path) if len(self._versions) <= MOST_FILES else None
        if tree is None:
            self._note(f"{path} cannot be inspected", torch_is_imported)
            return torch_is_imported

        for statement in tree.body:
            if hazard := find_hazard(statement):
                self._note(f"{path}:{hazard[0]} {hazard[1]}", torch_is_imported)
            for node in ast.walk(statement):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    after = torch_is_imported
                    for name in _imported_names(node, source):
                        after = self._follow(name, f"{path}:{node.lineno}", after)
                    if node is statement:  # a nested import may never run
                        torch_is_imported = after
        self._imports_torch[key] = torch_is_imported
        return torch_is_imported

    def _follow(self, name: str, place: str, torch_is_imported: bool) -> bool:
        top = name.partition(".")[0]
        if top == "torch":
            self.uses_torch = True
            return True
        if top == "torchpass_hpc":
            return torch_is_imported
        chain = find_chain(name, self._first_directory)
        paths = [source.path for source in chain if source.path and os.path.isabs(source.path)]
        if paths and self._is_the_users(top, paths[0]):
            for source in chain:
                torch_is_imported = self._read(source, torch_is_imported)
        elif chain and top not in sys.stdlib_module_names and top not in INERT_PACKAGES:
            self._note(f"{place} imports {top}, which may set environment variables", torch_is_imported)
        return torch_is_imported

    def _is_the_users(self, top: str, path: str) -> bool:
        if top == self._own_package:
            return True
        # A cluster's environment modules put installed packages on PYTHONPATH too.
        beside_script = self._first_directory is not None and path.startswith(self._first_directory + os.sep)
        return not is_installed(path) and (beside_script or top not in INERT_PACKAGES)

    def _note(self, hazard: str, torch_is_imported: bool) -> None:
        if torch_is_imported:
            self.hazard_after_torch = self.hazard_after_torch or hazard
        else:
            self.hazard_before_torch = self.hazard_before_torch or hazard


def _imported_names(node: ast.Import | ast.ImportFrom, source: Source) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
        return
    package = source.name if source.is_package else source.name.rpartition(".")[0]
    try:
        module = resolve_name("." * node.level + (node.module or ""), package)
    except ImportError:
        return  # the script will fail at this line too
    yield from (f"{module}.{alias.name}" for alias in node.names)


def _parse(path: str) -> ast.Module | None:
    if not os.path.isfile(path):  # reading a pipe would use it up
        return None
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        return None


def _version(path: str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None


def find_hazard(statement: ast.stmt) -> tuple[int, str] | None:
    """Spots code that could change what a later import does. When in doubt, it says that it could.

    The line and a few words on the first hazard in a statement, bodies of functions included.
    """
    harmless: set[ast.AST] = set()
    for node in ast.walk(statement):  # parents come before their children
        harmless.update(_harmless_environments(node))
        if node not in harmless and (what := _describe(node)):
            return getattr(node, "lineno", statement.lineno), what
    return None


def _describe(node: ast.AST) -> str | None:
    match node:
        case ast.Attribute(value=ast.Name(id="sys"), attr=name) if name in IMPORT_MACHINERY:
            return f"uses sys.{name}"
        case ast.Attribute(value=ast.Name(id="sys"), attr="stdout" | "stderr" as name, ctx=ast.Store()):
            return f"replaces sys.{name}"
        case ast.ImportFrom(module="sys", names=names) if IMPORT_MACHINERY & {alias.name for alias in names}:
            return "uses the import path"
        case ast.Call(func=ast.Attribute(attr="getLogger"), args=[ast.Constant(value=str(name))]):
            return "sets up one of torch's loggers" if name.partition(".")[0] == "torch" else None
        case ast.Name(id=name) if name in RISKY_BUILTINS:
            return f"uses {name}"
        case ast.alias(name=name, asname=None) if name in ENVIRONMENTS:
            return None  # its uses are still seen under that name
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name) | ast.Constant(str(name)):
            if name in ENVIRONMENTS:
                return "may set an environment variable"
            return f"uses {name}" if name in RISKY_NAMES else None
    return None


def _harmless_environments(node: ast.AST) -> list[ast.expr]:
    """The parts of `node` that, if they are os.environ, are only read or given a harmless variable."""
    match node:
        case ast.Subscript(value=environment, ctx=ast.Load()):
            return [environment]
        case ast.Attribute(value=environment, attr=method) if method in READING_METHODS:
            return [environment]
        case (
            ast.Subscript(value=environment, slice=ast.Constant(value=str(name)))
            | ast.Call(
                func=ast.Attribute(value=environment, attr="setdefault" | "pop"),
                args=[ast.Constant(value=str(name)), *_],
            )
        ):
            return [environment] if name.startswith(READ_LATE) else []
        case ast.Call(func=ast.Name(id=function), args=arguments) if function in READING_FUNCTIONS:
            return arguments
        case ast.Compare(comparators=comparators):
            return comparators
        case ast.For(iter=environment) | ast.comprehension(iter=environment):
            return [environment]
        case ast.Dict(keys=keys, values=values):
            return [value for key, value in zip(keys, values, strict=True) if key is None]
    return []
