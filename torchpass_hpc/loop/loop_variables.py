"""Keeps the script's own running loops and their variables in step when a new process gets the job's values.

A running `for` keeps its iterator. So what the script has worked out for it from the loaded position, such as
the offset of an `enumerate` that counts afresh, must not be replaced by the old process's.
"""

import ast
import dis
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from torchpass_hpc.refusal import Refusal
from torchpass_hpc.source import files, user_code
from torchpass_hpc.source.frames import read_frame, write_frame
from torchpass_hpc.values import digest

_Key = tuple[int, str]


class Counts(NamedTuple):
    """By frame and name: whole numbers, and the lengths of the sequences that a loop reads."""

    values: dict[_Key, int]
    of_inner_loop: set[_Key]
    of_outer_loops: set[_Key]


def read_counts(frame: FrameType) -> Counts:
    counts, is_inner = Counts({}, set(), set()), True
    for depth, each in enumerate(_own_frames(frame)):
        variables = _variables(each)
        counts.values.update(
            ((depth, name), value) for name, value in variables.items() if type(value) is int
        )
        for targets, sources in _loops_around(each.f_code, each.f_lineno):
            for name in sources:
                value: Any = variables.get(name)
                # Asks the class: a configuration object may answer an unknown name with any error.
                if isinstance(value, list | tuple) or (hasattr(type(value), "ndim") and value.ndim):
                    counts.values[depth, name] = len(value)
            if is_inner:
                counts.of_inner_loop.update((depth, name) for name in targets + sources)
            else:
                counts.of_outer_loops.update((depth, name) for name in targets if name != "_")
            is_inner = False
    return counts


@contextmanager
def counts_kept(frame: FrameType, first: dict[_Key, int], saved: dict[_Key, int]) -> Iterator[None]:
    """Around a restore. `first` is from the old process's first block, `saved` from its latest."""
    own, frames = read_counts(frame), _own_frames(frame)
    differing = {key for key, value in own.values.items() if saved.get(key, value) != value}
    for key in differing & own.of_outer_loops:
        raise Refusal(
            f"in a new process the loop's variable `{key[1]}` is {own.values[key]}, not {saved[key]}; "
            "register it and begin its loop there, or use tp.epochs and tp.steps"
        )
    loaded = {key for key in differing if first.get(key, own.values[key]) != own.values[key]}
    staying = loaded | (differing & own.of_inner_loop) if differing & own.of_inner_loop else set()
    values = {key: _variables(frames[key[0]])[key[1]] for key in staying}
    contents = [(each, list(each)) for each in values.values() if type(each) is list]
    views = [(each, each.data) for each in values.values() if torch.is_tensor(each)]
    yield
    for each, items in contents:
        each[:] = items
    for tensor, view in views:
        tensor.data = view
    for (depth, name), value in values.items():
        if frames[depth].f_code.co_name == "<module>":
            frames[depth].f_globals[name] = value
        else:
            write_frame(frames[depth], {name: value}, [])


def read_by_for(frame: FrameType | None) -> Iterator[object]:
    """The values that the running loops name as their sources."""
    for each in _own_frames(frame):
        if names := [name for _, sources in _loops_around(each.f_code, each.f_lineno) for name in sources]:
            yield from map((each.f_globals | _variables(each)).get, names)


def _own_frames(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames += [frame] if user_code.is_own_code(frame.f_code) else []
        frame = frame.f_back
    return frames


def _variables(frame: FrameType) -> dict[str, Any]:
    return frame.f_globals if frame.f_code.co_name == "<module>" else read_frame(frame)


@functools.cache
def _loops_around(code: CodeType, line: int) -> list[tuple[list[str], list[str]]]:
    """From the inside out: the names that each `for` assigns, and those in its source."""
    file = files.read(code.co_filename)
    scope = file and file.scope(code.co_name, code.co_firstlineno)
    loops = [each for each in files.in_scope(scope) if isinstance(each, ast.For)] if scope else []
    around = [each for each in loops if each.body[0].lineno <= line <= (each.body[-1].end_lineno or 0)]
    return [
        (_names(each.target), _names(each.iter)) for each in sorted(around, key=lambda each: -each.lineno)
    ]


def _names(tree: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]


def digest_of_targets(frame: FrameType) -> digest.Digest:
    """The batch if the loop yields one, since a resumed `enumerate` may count afresh; else its numbers."""
    scope = {**frame.f_globals, **frame.f_locals}
    values = {
        name: scope[name] for name in _targets(frame.f_code, frame.f_lasti) if name != "_" and name in scope
    }
    numbers = {name: value for name, value in values.items() if isinstance(value, int)}
    return digest.of_batch(values) or digest.digest(numbers)


@functools.cache
def _targets(code: CodeType, offset: int) -> list[str]:
    instructions = list(dis.get_instructions(code))
    heads = [
        position
        for position, instruction in enumerate(instructions)
        if instruction.opname == "FOR_ITER" and instruction.offset < offset < instruction.argval
    ]
    names: list[str] = []
    for instruction in instructions[heads[-1] + 1 :] if heads else ():
        if instruction.opname == "STORE_FAST_STORE_FAST":
            names += instruction.argval
        elif instruction.opname == "STORE_FAST_LOAD_FAST":
            return [*names, instruction.argval[0]]
        elif instruction.opname.startswith("STORE_"):
            names.append(instruction.argval)
        elif not instruction.opname.startswith(("UNPACK_", "EXTENDED_ARG")):
            break
    return names
