"""Reads one GPU's counters and flags."""

from collections.abc import Callable, Sequence
from typing import Any

import pynvml

from torchpass_launcher.health.readings import Reading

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


class Meter:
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
