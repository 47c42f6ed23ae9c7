"""Warns of variables that a move would leave behind. It looks after 1, 2, 4, 8, ... turns."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch

from torchpass_hpc.garbage import uncollected
from torchpass_hpc.state.parts import Parts

if TYPE_CHECKING:
    from torchpass_hpc.transparent.unregistered import Look

_MOST_WARNINGS = 10


@dataclass
class _Registration:
    code: CodeType
    line: int
    variable: str
    part: object


@dataclass
class _Series:
    turns: int = 0
    latest: Look | None = None
    loop: object = None


class Oversight:
    def __init__(self, parts: Parts, warn: Callable[[str], None]) -> None:
        self._parts = parts
        self._warn = warn
        self._registrations: dict[str, _Registration] = {}
        self._series: dict[str, _Series] = {}
        self._warned: set[str] = set()

    def note_registration(self, parts: Mapping[str, Any], caller: FrameType) -> None:
        variables = dict(caller.f_locals)
        for name, part in parts.items():
            self._registrations.pop(name, None)
            holders = [variable for variable, value in variables.items() if value is part]
            if holders and name not in ("save", "load"):
                variable = name if name in holders else holders[0]
                self._registrations[name] = _Registration(caller.f_code, caller.f_lineno, variable, part)

    def go_on_from(self, turns: int) -> None:
        """The rank's last process has had the early looks, which would slow this one's first steps."""
        self._series["step"] = _Series(turns)

    def note_turn(self, unit: str, loop: object = None, source: object = None) -> None:
        """Only two turns of one `loop` are compared: a head may set what it likes."""
        series = self._series.setdefault(unit, _Series())
        turn, series.turns = series.turns, series.turns + 1
        is_first_of_pair = turn.bit_count() == 1
        if (is_first_of_pair or series.latest) and len(self._warned) < _MOST_WARNINGS:
            earlier, series.latest = series.latest if series.loop == loop else None, None
            with suppress(Exception), uncollected():  # Advice is not worth a job.
                from torchpass_hpc.transparent.unregistered import Look

                look = Look(sys._getframe(), self._parts, source)
                series.latest, series.loop = look if is_first_of_pair else None, loop
                rebound = dict(self._rebound())
                for name in rebound.values():
                    self._warn_once(
                        name, "has been given another object since; change it in place, or register it again"
                    )
                for name in look.changes_since(earlier) if earlier else ():
                    if name.split("`")[1] not in rebound:
                        self._warn_once(
                            name,
                            f"changes from {unit} to {unit} but is not registered, "
                            "so a replacement would start it afresh; keep it in a registered dict",
                        )

    def _warn_once(self, name: str, problem: str) -> None:
        if name not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(name)
            self._warn(f"{name} {problem}")

    def _rebound(self) -> Iterator[tuple[str, str]]:
        frame: FrameType | None = sys._getframe()
        while frame:
            for each in (each for each in self._registrations.values() if each.code is frame.f_code):
                value = frame.f_locals.get(each.variable, each.part)
                wraps_it = isinstance(value, torch.nn.Module) and any(
                    inner is each.part for inner in value.modules()
                )
                if value is not each.part and not wraps_it:
                    yield (
                        each.variable,
                        f"`{each.variable}`, registered in {each.code.co_filename} line {each.line},",
                    )
            frame = frame.f_back
