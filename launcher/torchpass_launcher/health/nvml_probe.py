"""The only process that calls NVML, since any call may hang. A byte on its input asks for a round at once."""

import ctypes
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import pynvml

from torchpass_launcher import reaping
from torchpass_launcher.health import readings as r
from torchpass_launcher.health.readings import Gpu, Reading

LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_FOUND)
_NEVER = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
)
_TRIES = 3
_RESET = 1

# Field ids by number: an older binding lacks the names.
_RECOVERY_ACTION = 230
_LINK_COUNT = 91
_ERRORS_OF_ALL_LINKS = (38, 45, 52, 59)
_ERRORS_OF_ONE_LINK = ((161, 162, 163), (208, 215))
"""Each generation of NVLink has its own fields."""
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_FABRIC_IS_READY = 3
_FabricInfo = getattr(pynvml, "c_nvmlGpuFabricInfo_v2_t", None) or pynvml.c_nvmlGpuFabricInfoV_t
_EVENTS = pynvml.nvmlEventTypeXidCriticalError | pynvml.nvmlEventTypeDoubleBitEccError
_POLL_INTERVAL = 0.1
"""An event is dated to within two of these."""
_MOST_EVENTS = 256
_LEAST_GAP = 1.0
"""Between rounds that events set off, since a faulty program can raise them without end."""


class Meter:
    """Reads one GPU's counters and flags."""

    def __init__(self, name: str, handle: Any) -> None:
        self.handle = handle
        self.gaps: dict[str, str] = {}
        self._name = name
        self._failures: dict[str, int] = {}
        self._probes: dict[str, Callable[[Reading], None]] = {
            "the driver's recovery action": self._recovery_action,
            "ECC errors": self._ecc,
            "remapped rows or retired pages": self._repairs,
            "temperature": self._temperature,
            "hardware slowdown": self._slowdown,
            "NVLink": self._nvlink,
        }

    def read(self) -> Reading:
        reading = Reading(self._name, is_lost=self.handle is None)
        for topic, probe in list(self._probes.items()):
            if reading.is_lost:
                break
            try:
                probe(reading)
                self._failures[topic] = 0
            except pynvml.NVMLError as error:
                self._take_error(topic, error, reading)
        return reading

    def _take_error(self, topic: str, error: Any, reading: Reading) -> None:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            reading.is_lost = True
        elif error.value == pynvml.NVML_ERROR_RESET_REQUIRED:
            reading.recovery_action = _RESET
        else:
            self._failures[topic] = self._failures.get(topic, 0) + 1
            if error.value in _NEVER:
                del self._probes[topic]
            if error.value in _NEVER or self._failures[topic] >= _TRIES:
                self.gaps[topic] = str(error)

    def _recovery_action(self, reading: Reading) -> None:
        reading.recovery_action = self._field(_RECOVERY_ACTION)

    def _ecc(self, reading: Reading) -> None:
        reading.uncorrected, reading.corrected = (
            pynvml.nvmlDeviceGetTotalEccErrors(self.handle, kind, pynvml.NVML_VOLATILE_ECC)
            for kind in (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED)
        )

    def _repairs(self, reading: Reading) -> None:
        """Since Ampere rows are remapped. Before it, pages were retired."""
        try:
            corrected, uncorrected, pending, failed = pynvml.nvmlDeviceGetRemappedRows(self.handle)
            reading.remapped_rows, reading.has_remap_failed = corrected + uncorrected, bool(failed)
        except pynvml.NVMLError as error:
            if error.value not in _NEVER:
                raise
            causes = range(pynvml.NVML_PAGE_RETIREMENT_CAUSE_COUNT)
            reading.retired_pages = sum(
                len(pynvml.nvmlDeviceGetRetiredPages(self.handle, cause)) for cause in causes
            )
            pending = pynvml.nvmlDeviceGetRetiredPagesPendingStatus(self.handle)
        reading.is_repair_pending = bool(pending)

    def _temperature(self, reading: Reading) -> None:
        reading.temperature = pynvml.nvmlDeviceGetTemperature(self.handle, pynvml.NVML_TEMPERATURE_GPU)
        reading.slowdown_temperature = pynvml.nvmlDeviceGetTemperatureThreshold(
            self.handle, pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN
        )

    def _slowdown(self, reading: Reading) -> None:
        try:
            reading.clock_reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self.handle)
        except pynvml.NVMLError_FunctionNotFound:
            reading.clock_reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self.handle)

    def _nvlink(self, reading: Reading) -> None:
        links = range(self._field(_LINK_COUNT))
        if not links:
            return
        families = [[(field, 0) for field in _ERRORS_OF_ALL_LINKS]]
        families += [[(field, link) for field in each for link in links] for each in _ERRORS_OF_ONE_LINK]
        # A GPU may count the same errors in two families.
        reading.nvlink_errors = max(sum(self._known_fields(family)) for family in families)
        reading.nvlinks_down = tuple(
            link for link in links if not pynvml.nvmlDeviceGetNvLinkState(self.handle, link)
        )

    def _field(self, field: int) -> int:
        (value,) = pynvml.nvmlDeviceGetFieldValues(self.handle, [field])
        if value.nvmlReturn:
            raise pynvml.NVMLError(value.nvmlReturn)
        return _number(value)

    def _known_fields(self, fields: Sequence[tuple[int, int]]) -> list[int]:
        values = pynvml.nvmlDeviceGetFieldValues(self.handle, fields)
        return [_number(value) for value in values if not value.nvmlReturn]


def _number(field: Any) -> int:
    return int(getattr(field.value, _VALUE_MEMBERS[field.valueType]))


class Unresolved(Exception):
    """Watching the wrong GPUs would be worse than watching none."""


def find_gpus(env: Mapping[str, str]) -> tuple[Gpu, ...]:
    """The job's own. NVML ignores CUDA_VISIBLE_DEVICES, so its entries are resolved to UUIDs here."""
    accessible = _accessible()
    visible = env.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return tuple(accessible)
    # CUDA numbers the fastest first, and GPUs of one model as NVML does.
    models = {gpu.model for gpu in accessible if gpu.model}
    is_in_order = len(models) < 2 or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    found = []
    for name in filter(None, map(str.strip, visible.split(","))):
        if name.isdecimal() and not is_in_order:
            raise Unresolved("they are of several models. Set CUDA_DEVICE_ORDER=PCI_BUS_ID")
        if name.startswith("MIG-"):
            parent = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(
                pynvml.nvmlDeviceGetHandleByUUID(name)
            )
            found.append(_describe(name, parent))
            continue
        matches = [gpu for gpu in accessible if name == gpu.name or _is_start_of(name, gpu.uuid)]
        if not matches and name.startswith("GPU-"):  # One that is off the bus no longer tells its UUID.
            matches = [gpu for gpu in accessible if not gpu.uuid][:1]
        if len(matches) != 1:
            raise Unresolved(f"CUDA_VISIBLE_DEVICES has {name}, which names no single GPU of this node")
        found.append(Gpu(name, matches[0].uuid, matches[0].model, matches[0].nvlink_domain))
    return tuple(found)


def _is_start_of(name: str, uuid: str) -> bool:
    return name.startswith("GPU-") and uuid.startswith(name)


def _accessible() -> list[Gpu]:
    """Numbered from 0, without those that the job's cgroup hides."""
    gpus: list[Gpu] = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            gpus.append(_describe(str(len(gpus)), pynvml.nvmlDeviceGetHandleByIndex(index)))
        except pynvml.NVMLError as error:
            if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
                gpus.append(Gpu(str(len(gpus)), ""))
            elif error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                raise
    return gpus


def _describe(name: str, handle: Any) -> Gpu:
    return Gpu(name, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), _domain(handle))


def _domain(handle: Any) -> str:
    """GPUs of one cluster and clique reach each other over NVLink, across nodes."""
    for call, info in (
        (pynvml.nvmlDeviceGetGpuFabricInfoV, _FabricInfo()),
        (pynvml.nvmlDeviceGetGpuFabricInfo, pynvml.c_nvmlGpuFabricInfo_t()),
    ):
        with suppress(pynvml.NVMLError):
            call(handle, ctypes.byref(info))
            cluster = bytes(info.clusterUuid)
            is_joined = info.state == _FABRIC_IS_READY and not info.status and any(cluster)
            return f"{cluster.hex()}.{info.cliqueId}" if is_joined else ""
    return ""


class Probe:
    def __init__(self, gpus: tuple[Gpu, ...]) -> None:
        self._meters = {gpu.name: Meter(gpu.name, _handle(gpu.uuid)) for gpu in gpus}
        self._names: dict[int | None, list[str]] = {}
        self._clean_at = time.monotonic()
        self._events: Any = None
        for name, meter in self._meters.items():
            if meter.handle is not None:
                self._listen_to(name, meter)

    def run(self, interval: float) -> None:
        while True:
            began = time.monotonic()
            readings = tuple(meter.read() for meter in self._meters.values())
            # An event dates an error more closely than the counter that it has raised, so it goes first.
            has_news = self._pass_on_events(0.0)
            gaps = {f"{topic} ({why})" for each in self._meters.values() for topic, why in each.gaps.items()}
            _send(r.Round(began, readings, tuple(f"NVML does not report {gap}" for gap in sorted(gaps))))
            self._rest(interval, has_news)

    def _rest(self, interval: float, has_news: bool) -> None:
        began = time.monotonic()
        while True:
            now = time.monotonic()
            patience = min(
                _POLL_INTERVAL, began + (min(interval, _LEAST_GAP) if has_news else interval) - now
            )
            if patience <= 0:
                return
            has_news |= self._pass_on_events(patience)
            # NVML's wait may return early, and with a lost GPU it does so every time.
            if _is_hurried(now + patience - time.monotonic()):
                return

    def _listen_to(self, name: str, meter: Meter) -> None:
        try:
            kinds = pynvml.nvmlDeviceGetSupportedEventTypes(meter.handle) & _EVENTS
            if not kinds:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            if self._events is None:
                self._events = pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(meter.handle, kinds, self._events)
            self._names.setdefault(_address(meter.handle), []).append(name)
        except pynvml.NVMLError as error:
            if error.value not in LOST:
                meter.gaps["Xid events"] = str(error)

    def _pass_on_events(self, patience: float) -> bool:
        """Whether something has happened."""
        has_news = False
        for _ in range(_MOST_EVENTS if self._names else 0):
            began = time.monotonic()
            try:
                event = pynvml.nvmlEventSetWait_v2(self._events, 0 if has_news else int(1000 * patience))
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:
                    return has_news or error.value in LOST
                self._clean_at = began
                break
            xid = event.eventData if event.eventType & pynvml.nvmlEventTypeXidCriticalError else None
            for name in self._names.get(_address(event.device), ()):
                _send(r.Event(name, xid, self._clean_at))
            has_news = True
        return has_news


def _handle(uuid: str) -> Any:
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(uuid) if uuid else None
    except pynvml.NVMLError as error:
        if error.value in LOST:
            return None
        raise


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _is_hurried(patience: float) -> bool:
    if not select.select([0], [], [], max(0.0, patience))[0]:
        return False
    if not os.read(0, 4096):
        os._exit(0)
    return True


def _send(answer: r.Answer) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(answer) + b"\n")
    sys.stdout.buffer.flush()


def main() -> None:
    reaping.die_with_parent(signal.SIGKILL)
    # Slurm sends the job's signals to each of its processes.
    for signum in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, signal.SIG_IGN)
    brief = msgspec.json.decode(sys.argv[1], type=r.Brief)
    try:
        pynvml.nvmlInit()
        gpus = find_gpus(os.environ) if brief.known is None else brief.known
        _send(r.Found(gpus))
        probe = Probe(gpus)
    except pynvml.NVMLError as error:
        _send(r.Blind(str(error), error.value in (pynvml.NVML_ERROR_NOT_READY, pynvml.NVML_ERROR_UNKNOWN)))
    except Unresolved as error:
        _send(r.Blind(str(error)))
    else:
        probe.run(brief.interval)


if __name__ == "__main__":
    main()
