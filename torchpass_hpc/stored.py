"""The tags by which a snapshot names this package's classes and functions.

pickle names them by module, so moving a file would break every stored snapshot. A tagged one counts as a
member of this module instead. Its tag is part of the format and never changes. Nor does the `__name__` of a
class whose objects a script can hold, which the object graph stores too. A new field needs a default, and a
new version of the archive, since an older release would ignore it.
"""

import dataclasses
import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

Tagged = TypeVar("Tagged")

_TAGS_OF_OLD_NAMES = {
    "comms.groups._remake": "late_group",
    "comms.links.LateGroups": "late_groups",
    "comms.links.Link": "group_spec",
    "comms.record.Entry": "collective_call",
    "comms.record.Record": "collective_log",
    "comms.stores.Log": "store_log",
    "loop.data.frozen.Draws": "rng_state",
    "loop.data.frozen._tensor": "plain_tensor",
    "loop.data.idle.SavedPart": "loader_component",
    "loop.data.idle.SavedSite": "loader_site",
    "loop.data.ledger.Start": "loader_start",
    "loop.data.ledger.Veterans": "persistent_workers",
    "loop.data.loaders.InlineMark": "inline_loader_position",
    "loop.data.loaders.LoaderMark": "loader_position",
    "loop.data.loaders.WorkersMark": "worker_loader_position",
    "loop.data.reports.WorkerState": "loader_worker_state",
    "loop.data.resting.Rest": "inactive_loader",
    "loop.data.resting.SavedLoader": "loader",
    "loop.data.saved.Saved": "source_state_dicts",
    "loop.data.sources._BarMark": "bar_position",
    "loop.data.sources._SequenceMark": "sequence_position",
    "loop.data.streams.Jump": "stream_state",
    "loop.data.streams.StreamMark": "stream_position",
    "loop.data.tape.Recording": "rng_log",
    "loop.data.worker.Order": "loader_worker_plan",
    "loop.epoch_cursor.Epoch": "epoch",
    "loop.epoch_cursor.EpochMark": "epoch_position",
    "loop.step_loop.Place": "library_position",
    "loop.warm_up.Call": "model_call",
    "parallel.ddp.WrapperState": "ddp_state",
    "parallel.dtensor._find_mesh": "device_mesh",
    "parallel.dtensor._itself": "identity",
    "parallel.dtensor._unpack": "dtensor",
    "parallel.fsdp2_gathered.Gathered": "fsdp_gathered",
    "parallel.fsdp2_settings.Settings": "fsdp_settings",
    "parallel.layouts.LayoutState": "layout_state",
    "state.in_place.Original": "registered_element",
    "state.local_modules.LocalState": "local_module_state",
    "state.unlisted.Unlisted": "module_extras",
    "state.writer.stored_tensor": "tensor",
    "transparent.call_stack.Call": "stack_entry",
    "transparent.calls.Forever": "while_loop",
    "transparent.calls.Unopened": "unopened_source",
    "transparent.graph.ended._child": "ended_child",
    "transparent.graph.ended._executor": "process_pool",
    "transparent.graph.ended._process": "ended_process",
    "transparent.graph.ended._result": "pool_result",
    "transparent.graph.ended.finished_thread": "ended_thread",
    "transparent.graph.forms.natives._blank": "blank_object",
    "transparent.graph.forms.natives._finished_thread": "ended_thread",
    "transparent.graph.forms.natives._idle_bar": "idle_bar",
    "transparent.graph.forms.natives._lock": "lock",
    "transparent.graph.forms.natives._pool": "thread_pool",
    "transparent.graph.forms.natives._read_only": "read_only_mapping",
    "transparent.graph.forms.natives._store_at": "prefix_store",
    "transparent.graph.own_values.Personal": "process_value",
    "transparent.loops.Place": "transparent_position",
    "transparent.readings.BarReading": "bar_iterator",
    "transparent.route.Hop": "resume_point",
    "wire.messages.Mark": "snapshot_id",
}
"""Archives before version 5 hold module paths. This table is their migration, and never grows."""

_OLD_FIELDS = {
    "birth": "initial_state",
    "blanks": "dummies",
    "generators": "rng_states",
    "head": "prologue",
    "holdings": "source_state",
    "hops": "resume_points",
    "lap_start": "pass_start",
    "links": "specs",
    "parts": "components",
    "record": "log",
    "rest": "inactive",
    "route": "resume_by",
    "sketch": "small_values",
    "veterans": "persistent",
}
"""The fields of tagged dataclasses that had another name in those archives."""

_tagged: dict[str, Any] = {}


def stored_as(tag: str) -> Callable[[Tagged], Tagged]:
    def register(thing: Any) -> Any:
        assert tag not in _tagged, tag
        thing.__module__, thing.__qualname__, _tagged[tag] = __name__, tag, thing
        if dataclasses.is_dataclass(thing):
            thing.__setstate__ = _set_fields  # type: ignore[union-attr]
        return thing

    return register


def _set_fields(instance: object, fields: dict[str, Any]) -> None:
    vars(instance).update((_OLD_FIELDS.get(name, name), value) for name, value in fields.items())


def __getattr__(tag: str) -> Any:
    if tag not in _tagged:
        raise AttributeError(f"no loaded module of torchpass defines the tag {tag!r}")
    return _tagged[tag]


def migrated(module: str, name: str) -> tuple[str, str]:
    """Where a class or function that a snapshot names is found today."""
    package, _, path = f"{module}.{name}".partition(".")
    if package != __package__:
        return module, name
    if path == "state.audit.Whole":
        return "builtins", "dict"
    return (__name__, _TAGS_OF_OLD_NAMES[path]) if path in _TAGS_OF_OLD_NAMES else (module, name)


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*migrated(module, name))


def loads(data: bytes) -> Any:
    """For a pickle inside a snapshot."""
    return Unpickler(io.BytesIO(data)).load()
