"""The only process that calls NVML, since any call may hang. A byte on its input asks for a round at once."""

import ctypes
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import pynvml

from torchpass_launcher import reaping
from torchpass_launcher.health import readings as r
from torchpass_launcher.health.nvml_devices import UNSUPPORTED, Devices, Unresolved, read_fabric
from torchpass_launcher.health.readings import Gpu, Reading

LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_FOUND)
_OUT_OF_REACH = (*UNSUPPORTED, pynvml.NVML_ERROR_OPERATING_SYSTEM, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
"""These tell of a sandbox or an old library, and not of the node."""
_TRIES = 3
_RESET, _DRAIN_AND_RESET = 1, 4

# Field ids by number: an older binding lacks the names.
_RECOVERY_ACTION = 230
_NEEDS_RESET, _NEEDS_DRAIN = 226, 227
_SLOWDOWN_MARGIN = 194
_LINK_COUNT = 91
_ERRORS_OF_ALL_LINKS = (38, 45, 52, 59)
_ERRORS_OF_ONE_LINK = ((161, 162, 163), (208, 215))
"""Each generation of NVLink has its own fields."""
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_SRAM, _FABRIC = "SRAM errors", "the NVLink fabric"
_EVENTS = pynvml.nvmlEventTypeXidCriticalError | pynvml.nvmlEventTypeDoubleBitEccError
_POLL_INTERVAL = 0.1
"""An event is dated to within two of these."""
_MOST_EVENTS = 256
_LEAST_GAP = 1.0
"""Between rounds that events set off, since a faulty program can raise them without end."""


class Meter:
    """Reads one GPU's counters and flags."""

    def __init__(self, gpu: Gpu, handle: Any) -> None:
        self.handle = handle
        self.gaps: dict[str, str] = {}
        self._name = gpu.name
        self._failures: dict[str, int] = {}
        self._probes: dict[str, Callable[[Reading], None]] = {
            "the driver's recovery action": self._recovery_action,
            "ECC errors": self._ecc,
            "remapped rows or retired pages": self._repairs,
            "temperature": self._temperature,
            "hardware slowdown": self._slowdown,
            "NVLink": self._nvlink,
            _SRAM: self._sram,
        }
        if not gpu.is_split:  # MIG turns NVLink off.
            self._probes[_FABRIC] = self._fabric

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
        elif error.value in UNSUPPORTED and topic in (_SRAM, _FABRIC):
            del self._probes[topic]  # No gap: only root may ask for the one, and many GPUs lack the other.
        else:
            self._failures[topic] = self._failures.get(topic, 0) + 1
            if error.value in UNSUPPORTED:
                del self._probes[topic]
            if error.value in UNSUPPORTED or self._failures[topic] >= _TRIES:
                self.gaps[topic] = str(error)

    def _recovery_action(self, reading: Reading) -> None:
        try:
            reading.recovery_action = self._field(_RECOVERY_ACTION)
        except pynvml.NVMLError as error:
            if error.value not in UNSUPPORTED:
                raise
            # Drivers before 570 have two flags instead.
            needs_reset, needs_drain = self._field(_NEEDS_RESET), self._field(_NEEDS_DRAIN)
            reading.recovery_action = _RESET if needs_reset else _DRAIN_AND_RESET if needs_drain else 0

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
            if error.value not in UNSUPPORTED:
                raise
            causes = range(pynvml.NVML_PAGE_RETIREMENT_CAUSE_COUNT)
            reading.retired_pages = sum(
                len(pynvml.nvmlDeviceGetRetiredPages(self.handle, cause)) for cause in causes
            )
            pending = pynvml.nvmlDeviceGetRetiredPagesPendingStatus(self.handle)
        reading.is_repair_pending = bool(pending)

    def _sram(self, reading: Reading) -> None:
        status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
        pynvml.nvmlDeviceGetSramEccErrorStatus(self.handle, ctypes.byref(status))
        reading.is_sram_worn = bool(status.bThresholdExceeded)

    def _temperature(self, reading: Reading) -> None:
        try:
            degrees = pynvml.nvmlDeviceGetTemperatureV(self.handle, pynvml.NVML_TEMPERATURE_GPU)
        except (pynvml.NVMLError_FunctionNotFound, pynvml.NVMLError_NotSupported):
            degrees = pynvml.nvmlDeviceGetTemperature(self.handle, pynvml.NVML_TEMPERATURE_GPU)
        reading.temperature = degrees
        try:
            reading.slowdown_temperature = pynvml.nvmlDeviceGetTemperatureThreshold(
                self.handle, pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN
            )
        except pynvml.NVMLError as error:
            if error.value not in (*UNSUPPORTED, pynvml.NVML_ERROR_DEPRECATED):
                raise
            # From Ada on, a GPU has a margin that falls as it warms, and slows down at a margin such as -2.
            margin = pynvml.nvmlDeviceGetMarginTemperature(self.handle)
            slows_at = ctypes.c_int32(self._field(_SLOWDOWN_MARGIN)).value
            reading.slowdown_temperature = degrees + margin - slows_at

    def _fabric(self, reading: Reading) -> None:
        reading.fabric = read_fabric(self.handle)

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


class Probe:
    def __init__(self, gpus: tuple[Gpu, ...], devices: Devices) -> None:
        self._meters = {gpu.name: Meter(gpu, devices.handles.get(gpu.uuid)) for gpu in gpus}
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
        devices = Devices()
        gpus = devices.to_watch(os.environ, brief) if brief.known is None else brief.known
        _send(r.Found(gpus))
        probe = Probe(gpus, devices)
    except pynvml.NVMLError as error:
        may_pass = error.value in (pynvml.NVML_ERROR_NOT_READY, pynvml.NVML_ERROR_UNKNOWN)
        _send(r.Blind(str(error), may_pass, is_of_driver=error.value not in _OUT_OF_REACH))
    except Unresolved as error:
        _send(r.Blind(str(error)))
    else:
        probe.run(brief.interval)


if __name__ == "__main__":
    main()
