"""Spots code that could change what a later import does. When in doubt, it says that it could."""

import ast

from torchpass_launcher.forkserver.variables import READ_LATE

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


def find_hazard(statement: ast.stmt) -> tuple[int, str] | None:
    """The line and a few words on the first hazard in a statement, bodies of functions included."""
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
