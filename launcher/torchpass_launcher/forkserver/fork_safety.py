"""Decides whether a worker can be forked, or would then differ from a fresh interpreter."""

import ast
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import resolve_name

from torchpass_launcher.forkserver.job import Job
from torchpass_launcher.forkserver.preload import Preload
from torchpass_launcher.forkserver.sources import Source, find_chain, find_main, is_installed

COLD_START_VARIABLE = "TORCHPASS_COLD_START"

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

# Native libraries read these as they load, where no Python hook can see it.
READ_BY_NATIVE_CODE = (
    "ATEN_",
    "BLIS_",
    "C10_",
    "CUDA_",
    "DNNL_",
    "GLIBC_",
    "GLOG_",
    "GOMP_",
    "GOTO",
    "INTEL_",
    "I_MPI_",
    "KINETO_",
    "KMP_",
    "LANG",
    "LC_",
    "LD_",
    "MALLOC_",
    "MKL",
    "MPI_",
    "NPY_",
    "NUMPY_",
    "OMPI_",
    "OMP_",
    "ONEDNN_",
    "OPENBLAS_",
    "PYTHON",
    "PYTORCH_",
    "TORCH_",
    "TZ",
)

# Read only when a process group, a device or another library is first used.
READ_LATE = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_VISIBLE_DEVICES",
    "GLOO_",
    "HF_",
    "LOCAL_RANK",
    "MASTER_",
    "NCCL_",
    "RANK",
    "TOKENIZERS_",
    "TORCH_NCCL_",
    "TORCHPASS_",
    "TRANSFORMERS_",
    "WANDB_",
    "WORLD_SIZE",
)


def _cuda_is_initialised() -> bool:
    """torch.cuda.is_initialized() misses the driver, which is_available() is enough to start."""
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}") in ("/dev/nvidia-uvm", "/dev/kfd"):
                return True
    return False


class Inspection:
    """Follows the script's imports in their order, noting what happens before and after `import torch`."""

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


class ForkSafety:
    """Says for each worker whether it may be forked. Called on the server's one thread."""

    def __init__(self, job: Job, preload: Preload, notify: Callable[[str], None]) -> None:
        self._job = job
        self._preload = preload
        self._notify = notify
        self._inspection: Inspection | None = None
        self._always_cold = self._unforkable_command()

    def warm_up(self) -> None:
        """Imports the rest of torch too, unless the script might set it up differently first."""
        if self.reason_for_cold(self._job.env):
            return
        inspection = self._inspect()
        if inspection.uses_torch and not inspection.hazard_after_torch:
            try:
                self._preload.import_extras()
            except Exception as error:
                self._give_up(f"importing torch's compiler failed ({error!r})")
                return
        if threading.active_count() > 1:
            self._give_up("an import started a thread, which a fork would lose")
        elif _cuda_is_initialised():
            self._give_up("an import initialised CUDA, which does not survive a fork")

    def reason_for_cold(self, env: dict[str, str]) -> str | None:
        if not self._always_cold and (shadow := self._shadowing_file()):
            self._give_up(f"{shadow} has the name of a module that torch or the launcher imports")
        if self._always_cold:
            return self._always_cold
        inspection = self._inspect()
        if inspection.hazard_before_torch:
            return f"before torch is imported, {inspection.hazard_before_torch}"
        if inspection.hazard_after_torch and self._preload.has_extras:
            return f"the script was edited, and now {inspection.hazard_after_torch}"
        for name in differing(self._preload.env, env):
            native = name.startswith(READ_BY_NATIVE_CODE) and not name.startswith(READ_LATE)
            if native or name in self._preload.variables_read:
                return f"the worker has its own {name}, which is read as torch is imported"
        return None

    def _give_up(self, reason: str) -> None:
        self._always_cold = reason
        self._notify(f"workers start in a fresh interpreter, which takes a few seconds longer: {reason}")

    def _unforkable_command(self) -> str | None:
        job = self._job
        if job.env.get(COLD_START_VARIABLE, "0") not in ("", "0"):
            return f"{COLD_START_VARIABLE} is set"
        if job.config.numa_options:
            return "NUMA binding must come before torch is loaded"
        if job.command[0] != sys.executable or job.command[1:] != sys.orig_argv[1:]:
            return f"the workers run {job.command[0]}, not the launcher's Python"
        if "$" in job.script:
            return "the script's name depends on the rank"
        return None

    def _inspect(self) -> Inspection:
        """A spare may start its workers days later, from files that have been edited since."""
        job = self._job
        if self._inspection is None or self._inspection.is_stale():
            importlib.invalidate_caches()
            entry = find_main(job.script, job.first_directory) if job.is_module else None
            script = Source("__main__", job.script, is_package=False)
            self._inspection = Inspection(entry or [script], job.first_directory, job.is_run_path)
        return self._inspection

    def _shadowing_file(self) -> str | None:
        directory = self._job.first_directory
        if directory is None:
            return None
        try:
            present = {entry.partition(".")[0] for entry in os.listdir(directory)}
        except OSError:
            return None
        for name in sorted(present & self._preload.module_names()):
            spec = PathFinder.find_spec(name, [directory])
            if spec and spec.origin and spec.origin != getattr(sys.modules.get(name), "__file__", None):
                return spec.origin
        return None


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


def differing(first: dict[str, str], second: dict[str, str]) -> list[str]:
    return sorted({name for name, _ in first.items() ^ second.items()})
