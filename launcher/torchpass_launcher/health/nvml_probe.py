"""The only process that calls NVML, since any call may hang. A byte on its input asks for a round at once."""

import ctypes
import os
import select
import signal
import sys
import time
from typing import Any

import msgspec
import pynvml

from torchpass_launcher import reaping
from torchpass_launcher.health import nvml_devices
from torchpass_launcher.health import readings as r
from torchpass_launcher.health.nvml_counters import LOST, Meter

_EVENTS = pynvml.nvmlEventTypeXidCriticalError | pynvml.nvmlEventTypeDoubleBitEccError
_SLICE = 0.1
"""An event is dated to within two of these."""
_MOST_EVENTS = 256
_LEAST_GAP = 1.0
"""Between rounds that events set off, since a faulty program can raise them without end."""


class Probe:
    def __init__(self, gpus: tuple[r.Gpu, ...]) -> None:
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
            patience = min(_SLICE, began + (min(interval, _LEAST_GAP) if has_news else interval) - now)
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
        gpus = nvml_devices.find(os.environ) if brief.known is None else brief.known
        _send(r.Found(gpus))
        probe = Probe(gpus)
    except pynvml.NVMLError as error:
        _send(r.Blind(str(error), error.value in (pynvml.NVML_ERROR_NOT_READY, pynvml.NVML_ERROR_UNKNOWN)))
    except nvml_devices.Unresolved as error:
        _send(r.Blind(str(error)))
    else:
        probe.run(brief.interval)


if __name__ == "__main__":
    main()
