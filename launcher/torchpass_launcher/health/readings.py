"""What the process that talks to NVML is told, and what it answers: one JSON value a line."""

from msgspec import Struct

FABRIC_IS_READY = 3


class Gpu(Struct, frozen=True):
    name: str
    """As CUDA_VISIBLE_DEVICES has it."""
    uuid: str
    """Empty if it was lost from the start."""
    model: str = ""
    nvlink_domain: str = ""
    is_split: bool = False
    """Into MIG instances."""
    absence: str = ""
    """If NVML does not list it at all: why it should."""


class Brief(Struct, frozen=True):
    interval: float
    known: tuple[Gpu, ...] | None = None
    """From an earlier process. Numbers may have changed since, if a GPU has gone."""
    expected: int = 0
    """The GPUs that Slurm counts."""
    ignored: tuple[str, ...] = ()


class Blind(Struct, frozen=True, tag=True):
    reason: str
    may_pass: bool = False
    is_of_driver: bool = False


class Found(Struct, frozen=True, tag=True):
    gpus: tuple[Gpu, ...]


class Event(Struct, frozen=True, tag=True):
    gpu: str
    xid: int | None
    """None for an uncorrected ECC error."""
    clean_at: float


class Fabric(Struct, frozen=True):
    """A GPU's place in the NVLink switch fabric, with NVML's numbers."""

    state: int
    failure: str = ""
    health_mask: int = 0
    health_summary: int = 0
    domain: str = ""
    """GPUs of one domain reach each other over NVLink, across nodes."""


class Reading(Struct):
    """Of one GPU. None where the driver gives no value."""

    gpu: str
    is_lost: bool = False
    recovery_action: int | None = None
    corrected: int | None = None
    uncorrected: int | None = None
    remapped_rows: int | None = None
    has_remap_failed: bool = False
    retired_pages: int | None = None
    is_repair_pending: bool = False
    is_sram_worn: bool = False
    temperature: int | None = None
    slowdown_temperature: int | None = None
    clock_reasons: int | None = None
    nvlink_errors: int | None = None
    nvlinks_down: tuple[int, ...] | None = None
    fabric: Fabric | None = None


class Round(Struct, frozen=True, tag=True):
    began: float
    readings: tuple[Reading, ...]
    gaps: tuple[str, ...]


Answer = Blind | Found | Event | Round
