"""Looks into the files that a batch script runs: other scripts, their modules and compiled programs."""

import mmap
import os
import re
from contextlib import suppress

LARGEST_FILE = 1 << 18

_IMPORT = re.compile(r"(?m)^[ \t]*(?:from +([\w.]+) +)?import +\(?([\w., ]+)")
_DEFINITION = re.compile(r"(?m)^(?:def|class) +(\w+).*\n?(?:[ \t)#].*\n?|\n)*")
_MOST_MODULES = 200
_NAME = rb"SLURM_[A-Z_]+|show\W+hostname"
_HARMLESS = re.compile(
    r'''^[ \t]*"""(?s:.*?)"""|#.*|\b\w+['"]] *=(?!=)'''
    r"|^[ \t@]*(?:print|echo|log(?:ger|ging)?|del|unset|os\.environ\.pop)\b(?!.*(?:file=|>|\|)).*"
    r"|(?:--nnodes|(?<=srun)[^\n]*?(?:--nodes|--ntasks|-[Nn])\b)\W*(?:str\()?[^\s,]*",
    re.MULTILINE,
)
_SUBTRACTION = r"""["']?(?:, *["']?\w+["']?)?[])} ]*-(?: *\d| +\w)"""


def read_text(path: str) -> str | None:
    """Of a longer file, one character more than LARGEST_FILE."""
    try:
        if not os.path.isfile(path):
            return None
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            text = file.read(LARGEST_FILE + 1)
    except (OSError, ValueError):
        return None
    return None if "\0" in text else text


def slurm_names_in(path: str) -> str:
    """Slurm's variables that a file of any size or kind names, quoted as a program would."""
    with (
        suppress(OSError, ValueError),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return "\n".join(f'"{name.decode(errors="replace")}"' for name in set(re.findall(_NAME, content)))
    return ""


def imported_text(text: str, home: str, directory: str) -> str:
    """What a Python program in `home` may run of the modules in `directory`, also by way of others."""
    texts: dict[str, str] = {}
    waiting = [(text, home)]
    while waiting and len(texts) < _MOST_MODULES:
        source, home = waiting.pop()
        for package, names in _IMPORT.findall(source):
            root = home if package.startswith(".") else directory
            for name in (f"{package}.{each.strip().partition(' ')[0]}" for each in names.split(",")):
                for path in module_files(name, root):
                    if path not in texts and (found := read_text(path)) is not None:
                        texts[path] = found
                        waiting.append((found, os.path.dirname(path)))
    return _reachable(text, "\n".join(texts.values()))


def _reachable(program: str, modules: str) -> str:
    """A function or a class counts once anything that counts has named it."""
    definitions: dict[str, str] = {}
    for each in _DEFINITION.finditer(modules):
        definitions[each[1]] = definitions.get(each[1], "") + each[0]
    reached = _DEFINITION.sub("", modules)
    new = program + _IMPORT.sub("", reached)
    while new := "".join(definitions.pop(name, "") for name in set(re.findall(r"\w+", new))):
        reached += f"\n{new}"
    return reached


def module_files(name: str, directory: str) -> list[str]:
    """Those that an import of it may run, the innermost last."""
    parts = [each for each in name.split(".") if each]
    stems = (os.path.join(directory, *parts[: length + 1]) for length in range(len(parts)))
    paths = (stem + ending for stem in stems for ending in ("/__init__.py", ".py"))
    return list(filter(os.path.isfile, paths))


def passes_on(name: str, text: str) -> bool:
    """Whether a program does more with it than print it, subtract from it or size srun or --nnodes."""
    lines = _HARMLESS.sub("", text).split("\n")

    def uses(word: str) -> list[str]:
        return [line for line in lines if re.search(rf"(?<![\\-])\b{word}\b(?!{_SUBTRACTION})", line)]

    for line in uses(name):
        copy = re.match(r"\s*(\w+) *[:?]?=(?!=)", line)
        if not copy or any(each is not line for each in uses(copy[1])):
            return True
    return False
