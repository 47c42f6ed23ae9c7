"""Pipeline stages tell each other their shapes in their first step, by running the model once.

A replacement has to ask, so after a swap all stages start over. An undisturbed run makes no such second pass,
so whatever it draws or changes is undone.
"""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

import torch

from torchpass_hpc.imports import when_imported
from torchpass_hpc.parallel.modules import with_extra_state
from torchpass_hpc.patching import InstanceTracker
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.values import dtensor

Readiness = tuple[bool, bool]
"""Whether a schedule has prepared for forward passes, and for backward ones."""


class Pipelines:
    """Knows all pipeline schedules, and makes them start over after a swap, on the script's thread."""

    def __init__(
        self,
        before_last_microbatch: Callable[[], None],
        without_trace: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._instances: list[InstanceTracker[Any]] = []
        self._unused: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        """Each stage and schedule as it was before its first step."""
        self._undisturbed: weakref.WeakKeyDictionary[Any, Readiness] = weakref.WeakKeyDictionary()
        """For a schedule that has yet to start over: how it would stand without the swap."""
        self._before_last_microbatch = before_last_microbatch
        self._without_trace = without_trace
        when_imported("torch.distributed.pipelining.schedules", self._track)

    def capture(self) -> list[Readiness]:
        return [self._undisturbed.get(schedule) or _readiness(schedule) for schedule in self._schedules()]

    def restore(self, readiness: list[Readiness]) -> None:
        schedules = self._schedules()
        if len(schedules) != len(readiness):
            raise Refusal(
                f"the script had {len(readiness)} pipeline schedules and its replacement has "
                f"{len(schedules)}; make them during set-up"
            )
        self._undisturbed.update(zip(schedules, readiness, strict=True))
        for used, attributes in self._unused.items():
            vars(used).update({name: copy.copy(value) for name, value in attributes.items()})

    def _schedules(self) -> list[Any]:
        return [schedule for instances in self._instances for schedule in instances.alive()]

    def _track(self, module: ModuleType) -> None:
        self._instances.append(InstanceTracker(module._PipelineSchedule))
        single, multi, stage = (
            module.PipelineScheduleSingle,
            module.PipelineScheduleMulti,
            module._PipelineStageBase,
        )
        single._initialize_stage = self._initialising(single._initialize_stage)
        multi._initialize_stages = self._initialising(multi._initialize_stages)
        forward = stage.forward_one_chunk

        @functools.wraps(forward)
        def forward_one_chunk(stage: Any, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
            # With that microbatch a later stage can finish its step before any backward pass here.
            if fwd_chunk_id + 1 == len(stage.args_recv_info):
                self._before_last_microbatch()
            return forward(stage, fwd_chunk_id, *args, **kwargs)

        stage.forward_one_chunk = forward_one_chunk

    def _initialising(self, initialise: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(initialise)
        def initialise_again(schedule: Any, *args: Any, **kwargs: Any) -> None:
            for each in (schedule, *_stages(schedule)):
                if each not in self._unused:
                    self._unused[each] = _working_attributes(each)
            if schedule in self._undisturbed and self._is_extra(schedule):
                with self._without_trace(), _left_as_they_are(_stages(schedule)):
                    initialise(schedule, *args, **kwargs)
            else:
                initialise(schedule, *args, **kwargs)
            self._undisturbed.pop(schedule, None)

        return initialise_again

    def _is_extra(self, schedule: Any) -> bool:
        """Whether an undisturbed run would not run the model here."""
        forward, backward = self._undisturbed[schedule]
        if hasattr(schedule, "_initialize_pp_stages"):  # From 2.12, at each change between step and eval.
            return forward and backward == schedule._has_backward
        return any(
            is_ready and set(_stages(other)) & set(_stages(schedule))
            for other, (is_ready, _) in self._undisturbed.items()
        )


def _stages(schedule: Any) -> list[Any]:
    return list(getattr(schedule, "_stages", None) or [schedule._stage])


def _readiness(schedule: Any) -> Readiness:
    prefix = "_stages" if hasattr(schedule, "_stages") else "_stage"
    return getattr(schedule, f"{prefix}_forward_initialized"), getattr(
        schedule, f"{prefix}_backward_initialized"
    )


def _working_attributes(unused: object) -> dict[str, Any]:
    """What steps fill in. The rest are settings, which the script may change."""
    return {
        name: copy.copy(value)
        for name, value in vars(unused).items()
        if name.endswith("_initialized")
        or (dataclasses.is_dataclass(value) and not isinstance(value, type))
        or (isinstance(value, (dict, list, set)) and not value)
        or (value is None and name not in ("_loss_fn", "group"))
    }


@contextmanager
def _left_as_they_are(stages: list[Any]) -> Iterator[None]:
    modules: list[torch.nn.Module] = [each for stage in stages for each in stage.submod.modules()]
    buffers = [
        (module, name, buffer, dtensor.local(buffer).clone())
        for module in modules
        for name, buffer in module.named_buffers(recurse=False)
    ]
    gradients = [(each, each.grad) for module in modules for each in module.parameters(recurse=False)]
    extras = [
        (module, copy.deepcopy(module.get_extra_state()))
        for stage in stages
        for module in with_extra_state(stage.submod).values()
    ]
    yield
    for module, extra in extras:
        module.set_extra_state(extra)
    for module, name, buffer, values in buffers:
        setattr(module, name, buffer)
        dtensor.local(buffer).detach().copy_(values)
    for parameter, gradient in gradients:
        parameter.grad = gradient
