"""A DTensor travels as its local tensor, and comes back on the receiving process's own mesh."""

import dataclasses
import functools
import operator
import pickle
import sys
import weakref
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from torchpass_hpc.patching import InstanceTracker
from torchpass_hpc.stored import stored_as
from torchpass_hpc.values.replicas import Replicas, replicas

_API = "torch.distributed.tensor._api"
_RANDOM = "torch.distributed.tensor._random"

_meshes: list[InstanceTracker[DeviceMesh]] = []
_replicas: weakref.WeakKeyDictionary[DeviceMesh, dict[Any, Replicas | None]] = weakref.WeakKeyDictionary()


def track_meshes() -> None:
    if not _meshes:
        _meshes.append(InstanceTracker(DeviceMesh))


def is_dtensor(value: object) -> bool:
    return _is_dtensor_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(256)
def _is_dtensor_class(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get(_API), "DTensor", ()))


def local(tensor: Any) -> torch.Tensor:
    """The tensor itself, if it is no DTensor."""
    return _settled(tensor._local_tensor if is_dtensor(tensor) else tensor)


def _settled(tensor: Any) -> torch.Tensor:
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor  # type: ignore[no-any-return]


def replicas_of(tensor: Any) -> Replicas | None:
    """The ranks that differ from this one only along the dimensions on which it is `Replicate`."""
    mesh, placements = tensor.device_mesh, tensor.placements
    known = _replicas.setdefault(mesh, {})
    if placements not in known:
        own = mesh.get_coordinate() or ()
        index = tuple(
            slice(None) if each.is_replicate() else at for each, at in zip(placements, own, strict=False)
        )
        known[placements] = replicas(tuple(mesh.mesh[index].flatten().tolist())) if own else None
    return known[placements]


def placement_key(tensor: Any) -> object:
    """Equal for two that are placed alike, while both live. To compare placements themselves is slow."""
    spec = tensor._spec
    return id(spec.mesh), *map(id, spec.placements)


class PackedSpecs:
    """Pickles each spec once, and not at every snapshot. Its mesh is left out."""

    def __init__(self) -> None:
        self._used: dict[int, tuple[dict[str, Any], bytes]] = {}
        self._earlier: dict[int, tuple[dict[str, Any], bytes]] = {}

    def forget_unused(self) -> None:
        self._earlier, self._used = self._used, {}

    def pack(self, spec: Any) -> bytes:
        known = self._used.get(id(spec)) or self._earlier.get(id(spec))
        # By identity: the id may be another spec's by now, and placements of two kinds can be equal.
        if not (known and all(map(operator.is_, map(vars(spec).get, known[0]), known[0].values()))):
            fields = {name: getattr(spec, name) for name in _field_names(spec.__class__) if name != "mesh"}
            known = fields, pickle.dumps(fields, 5)
        self._used[id(spec)] = known
        return known[1]


def reduce(value: Any, specs: PackedSpecs) -> Any:
    """For a pickler. NotImplemented leaves the value to it."""
    if is_dtensor(value):
        spec, inner = value._spec, _settled(value._local_tensor)
        inner = _detached(inner) if inner.requires_grad else inner
        return _unpack, (inner, spec.mesh, specs.pack(spec), value.requires_grad and value.is_leaf)
    if isinstance(value, torch.Tensor):
        return (_itself, (inner,)) if (inner := local(value)) is not value else NotImplemented
    if isinstance(value, DeviceMesh):
        state = {name: each for name, each in vars(value).items() if name not in ("_hash", "_pg_registry")}
        return _find_mesh, (_shape(value), state)
    return NotImplemented


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    """A subclass's `detach` may drop attributes, such as the scale of torchao's float8 weights."""
    detached = tensor.detach()
    if type(detached) is type(tensor) is not torch.Tensor:
        vars(detached).update(vars(tensor))
    return detached


def has_random_tracker() -> bool:
    return getattr(sys.modules.get(_RANDOM), "_rng_tracker", None) is not None


def set_random_tracker(is_there: bool) -> None:
    """On a GPU the first random operation makes one, with a broadcast that survivors would not repeat."""
    if is_there != has_random_tracker():
        module: Any = sys.modules[_RANDOM]
        meshes = (mesh for mesh in _alive() if mesh.device_type != "cpu")
        module._rng_tracker = (
            module.OffsetBasedRNGTracker(next(meshes), run_state_sync=False) if is_there else None
        )


@functools.cache
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.init]


def _alive() -> list[DeviceMesh]:
    return [mesh for instances in _meshes for mesh in instances.alive()]


def _shape(mesh: DeviceMesh) -> object:
    return mesh.device_type, mesh.mesh_dim_names, mesh.mesh.tolist()


@stored_as("device_mesh")
def _find_mesh(shape: object, state: dict[str, Any]) -> DeviceMesh:
    """One that the set-up has not made is rebuilt on the groups of the same names."""
    alike = [mesh for mesh in _alive() if _shape(mesh) == shape]
    for mesh in alike:
        if getattr(mesh, "_dim_group_names", None) == state.get("_dim_group_names"):
            return mesh
    if alike:
        return alike[0]
    mesh = DeviceMesh.__new__(DeviceMesh)
    getattr(mesh, "__setstate__", vars(mesh).update)(state)
    return mesh


@stored_as("dtensor")
def _unpack(inner: torch.Tensor, mesh: DeviceMesh, spec: bytes, requires_grad: bool) -> torch.Tensor:
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec

    return DTensor(inner, DTensorSpec(mesh=mesh, **pickle.loads(spec)), requires_grad=False).requires_grad_(
        requires_grad
    )


@stored_as("identity")
def _itself(value: Any) -> Any:
    return value
