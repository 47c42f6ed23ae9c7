"""The source for GPUs: runs the probing process, and never waits for it beyond a deadline."""

import ctypes
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

import msgspec

from torchpass_launcher.background import intervals, is_ready
from torchpass_launcher.config.health_policy import XID_GROUPS, Policy
from torchpass_launcher.config.settings import MINUTE, HealthSettings
from torchpass_launcher.health import expected
from torchpass_launcher.health import readings as r
from torchpass_launcher.health.findings import Counter, Look, Series, Sign
from torchpass_launcher.wording import count

_EVENTS_LAST = MINUTE
_CONTAINED_ERROR = 94
_WARM = 15
"""Degrees below slowdown. Further down, a rising temperature is a GPU that has begun to work."""
_SLOWDOWNS = {0x40: "heat", 0x80: "the power brake", 0x08: "its hardware"}
_SOFTWARE_SLOWDOWN = 0x20
_FABRIC_STATES = {1: "has not started to join", 2: "is still joining"}
_UNHEALTHY, _LIMITED = 2, 3
_RESETS = {1: "a reset", 2: "a reboot of the node", 6: "a reset of its bus", 7: "a reboot of the system"}
_LIBRARY = "libnvidia-ml.so.1"
_TRIES = 3
_DYING = r.Blind("the process that asks NVML keeps dying", may_pass=True)
_NOT_WATCHED = "GPUs are not watched"
_NO_LIBRARY = f"there is no {_LIBRARY}"
NO_DRIVER = f"{_NOT_WATCHED}: {_NO_LIBRARY}"


class GpuSigns:
    """Turns one GPU's readings and events into signs."""

    def __init__(self, gpu: r.Gpu, policy: Policy, interval: float) -> None:
        self._gpu = gpu
        self._policy = policy
        self._interval = interval
        self._uncorrected, self._rows, self._pages = Counter(), Counter(), Counter()
        self._corrected, self._link_errors, self._slowdowns, self._throttles = (
            Counter(policy.rule(signal).window)
            for signal in ("ecc_corrected", "nvlink_errors", "hw_slowdown", "sw_slowdown")
        )
        self._temperatures = Series(policy.rule("temperature_trend").window)
        self._slowed_by = ""
        self._unused_links: set[int] | None = None
        self._counted_at = 0.0
        self._memory_event: tuple[float, float] | None = None
        self._events: dict[str, tuple[float, Sign]] = {}
        self._states: list[Sign] = []

    def current(self, now: float) -> list[Sign]:
        """An event stays a sign for long enough to tell whether other nodes have it too."""
        lasts = max(_EVENTS_LAST, 4 * self._interval)
        self._events = {signal: each for signal, each in self._events.items() if now < each[0] + lasts}
        return [*(sign for _, sign in self._events.values()), *self._states]

    def take_event(self, event: r.Event, now: float) -> None:
        if event.xid in (None, _CONTAINED_ERROR, *XID_GROUPS["xid_memory"]):
            self._memory_event = (now, self._date_of_error(now, event.clean_at))
        if event.xid is None:
            self._note("ecc_uncorrected", "has had an uncorrected ECC error", now, event.clean_at)
        else:
            self._note(f"xid_{event.xid}", f"has raised Xid {event.xid}", now, event.clean_at)

    def take_reading(self, reading: r.Reading, now: float) -> None:
        if reading.uncorrected is not None:
            self._uncorrected.add(now, reading.uncorrected)
            if self._uncorrected.rise:
                clean_at = self._date_of_error(now, self._counted_at)
                self._note("ecc_uncorrected", "has had an uncorrected ECC error", now, clean_at)
            self._counted_at = now
        sources = (self._driver, self._memory, self._heat, self._links, self._fabric)
        self._states = [self._sign(*found) for source in sources for found in source(reading, now)]

    def _date_of_error(self, now: float, otherwise: float) -> float:
        """One error shows as several events, and in the counter up to a round later."""
        if self._memory_event and now < self._memory_event[0] + 2 * self._interval:
            return self._memory_event[1]
        return otherwise

    def _driver(self, reading: r.Reading, now: float) -> Iterator[tuple[str, str]]:
        if self._gpu.absence:
            yield "gpu_missing", f"is missing: {self._gpu.absence}"
        elif reading.is_lost:
            yield "gpu_lost", "has fallen off the bus"
        if reading.recovery_action in _RESETS:
            yield "gpu_reset", f"needs {_RESETS[reading.recovery_action]}, says the driver"
        elif reading.recovery_action:
            yield (
                "gpu_drain",
                f"is to be drained, says the driver (recovery action {reading.recovery_action})",
            )

    def _memory(self, reading: r.Reading, now: float) -> Iterator[tuple[str, str]]:
        if rate := self._rate("ecc_corrected", self._corrected, reading.corrected, now):
            yield "ecc_corrected", f"corrects {rate:.0f} ECC errors a minute"
        for counter, value in ((self._rows, reading.remapped_rows), (self._pages, reading.retired_pages)):
            if value is not None:
                counter.add(now, value)
        if reading.has_remap_failed:
            yield "row_remap_failed", "has failed to remap a row of its memory"
        if reading.is_sram_worn:
            yield "sram_threshold", "has had more SRAM errors than NVIDIA's threshold for a repair"
        if self._pages.total >= self._limit("retired_pages"):
            yield "retired_pages", f"has retired {self._pages.total:.0f} pages of its memory during this job"
        if reading.is_repair_pending:
            yield "memory_repair", "has a repair of its memory waiting for a reset"
        elif self._rows.total or self._pages.total:
            yield "memory_repair", "has taken some of its memory out of use during this job"

    def _heat(self, reading: r.Reading, now: float) -> Iterator[tuple[str, str]]:
        if reading.clock_reasons is not None:
            causes = [cause for bit, cause in _SLOWDOWNS.items() if reading.clock_reasons & bit]
            self._slowed_by = causes[0] if causes else self._slowed_by
            self._slowdowns.add(now, self._slowdowns.total + bool(causes))
            if causes or self._slowdowns.rise:
                yield "hw_slowdown", f"keeps being slowed down by {self._slowed_by}"
            is_throttled = bool(reading.clock_reasons & _SOFTWARE_SLOWDOWN)
            self._throttles.add(now, self._throttles.total + is_throttled)
            if is_throttled or self._throttles.rise:
                yield "sw_slowdown", "keeps being slowed down by the driver, to stay cool"
        if reading.temperature is None or not reading.slowdown_temperature:
            return
        self._temperatures.add(now, reading.temperature)
        headroom, trend = reading.slowdown_temperature - reading.temperature, self._temperatures.per_minute
        where = f"is at {reading.temperature} C, and slows down at {reading.slowdown_temperature} C"
        if headroom <= self._limit("temperature"):
            yield "temperature", where
        if headroom <= _WARM and trend >= self._limit("temperature_trend"):
            yield "temperature_trend", f"warms by {trend:.1f} C a minute; it {where}"

    def _links(self, reading: r.Reading, now: float) -> Iterator[tuple[str, str]]:
        if rate := self._rate("nvlink_errors", self._link_errors, reading.nvlink_errors, now):
            yield "nvlink_errors", f"has {rate:.0f} NVLink errors a minute"
        if reading.nvlinks_down is not None:
            down = set(reading.nvlinks_down)
            self._unused_links = down if self._unused_links is None else self._unused_links & down
            if lost := sorted(down - self._unused_links):
                yield "nvlink_down", f"has lost NVLink {', '.join(map(str, lost))}"

    def _fabric(self, reading: r.Reading, now: float) -> Iterator[tuple[str, str]]:
        if not ((fabric := reading.fabric) and fabric.state):
            return
        # In the mask's fields of two bits, 1 means yes. A configuration of 1 is the correct one.
        mask = fabric.health_mask
        is_degraded, is_route_bad, configuration = mask & 3 == 1, mask >> 4 & 3 == 1, mask >> 8 & 15
        if fabric.state in _FABRIC_STATES:
            yield "fabric_down", f"{_FABRIC_STATES[fabric.state]} the NVLink fabric. Check the fabric manager"
        elif fabric.failure:
            yield "fabric_down", f"has failed to join the NVLink fabric ({fabric.failure})"
        elif is_route_bad:
            yield "fabric_down", "has an unhealthy route in the NVLink fabric"
        elif configuration > 1 or fabric.health_summary == _UNHEALTHY:
            yield "fabric_down", f"is unhealthy in the NVLink fabric (health mask {mask:#x})"
        elif is_degraded or fabric.health_summary == _LIMITED:
            yield "fabric_degraded", "has less than its full bandwidth in the NVLink fabric"

    def _rate(self, signal: str, counter: Counter, value: int | None, now: float) -> float:
        """0 if it is under the limit."""
        if value is None:
            return 0.0
        counter.add(now, value)
        return counter.per_minute if counter.per_minute >= self._limit(signal) else 0.0

    def _limit(self, signal: str) -> int:
        limit = self._policy.rule(signal).limit
        assert limit
        return limit

    def _note(self, signal: str, text: str, now: float, clean_at: float) -> None:
        earlier = self._events.get(signal)
        self._events[signal] = (now, earlier[1] if earlier else self._sign(signal, text, clean_at))

    def _sign(self, signal: str, text: str, clean_at: float | None = None) -> Sign:
        gpu = self._gpu
        label = gpu.name if gpu.uuid in ("", gpu.name) else f"{gpu.name} ({gpu.uuid})"
        return Sign(signal, gpu.name, f"GPU {label} {text}", True, clean_at)


class GpuSource:
    """Owns the process that asks NVML. One of the watcher's threads runs `looks`."""

    def __init__(
        self, settings: HealthSettings, env: Mapping[str, str], configured: int | None = None
    ) -> None:
        """`configured` is for a look at the whole node, with no job: the GPUs that Slurm counts there.

        Uncorrected errors then count since the driver was loaded, and not from now on.
        """
        self.gpus: tuple[r.Gpu, ...] | None = None
        self.is_blind = False
        self._is_driverless = False
        self._cards = expected.has_nvidia_cards()
        counted = expected.held_by_job(env) if configured is None else configured
        self._expected = 0 if self._cards is False else counted  # Slurm's GPUs may be another maker's.
        self._settings = settings
        self._env = env
        self._from_boot = configured is not None
        self._signs: dict[str, GpuSigns] = {}
        self._round = r.Round(-math.inf, (), ())
        self._hurry_in, self._hurry_out = os.pipe()
        os.set_blocking(self._hurry_out, False)

    @property
    def has_gpus(self) -> bool:
        if self.gpus is not None:
            return bool(self.gpus)
        names = expected.visible_names(self._env)
        return bool(self._expected or names) or (names is None and not self._is_driverless)

    @property
    def lacks_driver(self) -> bool:
        """Though the job is to use GPUs. Under Slurm, a profile's CUDA_VISIBLE_DEVICES does not show that."""
        is_named = "SLURM_JOB_ID" not in self._env and expected.visible_names(self._env)
        return self._is_driverless and bool(self._expected or is_named)

    def hurry(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._hurry_out, b"!")

    def looks(self) -> Iterator[Look]:
        try:
            ctypes.CDLL(_LIBRARY)  # Loading it does not call the driver, and spares most hosts a process.
        except OSError:
            # A job's container may just lack the library, so only a look at the whole node can tell.
            is_fault = self._from_boot and bool(self._cards)
            yield self._give_up(r.Blind(_NO_LIBRARY, is_of_driver=True), is_fault)
            return
        failures, blind = 0, _DYING
        while failures < _TRIES and blind.may_pass:
            blind = _DYING
            with self._start() as probe:  # Leaving waits for its end, so stuck ones never pile up.
                try:
                    for answer in self._answers(probe):
                        if isinstance(answer, r.Blind):
                            blind = answer
                        elif self._take(answer):
                            failures = 0
                            yield self._look()
                    failures += 1
                except TimeoutError:
                    probe.kill()
                    text = f"NVML has not answered for {self._settings.probe_timeout:g} s"
                    yield self._look(Sign("driver_hang", "", text))
                finally:
                    probe.kill()
            time.sleep(min(1.0, self._settings.interval) if blind.may_pass else 0.0)
        yield self._give_up(blind, blind.is_of_driver)

    def _give_up(self, blind: r.Blind, is_fault: bool) -> Look:
        self.is_blind, self._is_driverless = True, blind.is_of_driver
        text = f"Slurm counts {count(self._expected, 'GPU')}, but the driver does not load: {blind.reason}"
        signs = (Sign("gpu_driver", "", text),) if is_fault and self._expected else ()
        return Look(time.monotonic(), signs, (f"{_NOT_WATCHED}: {blind.reason}",))

    def _start(self) -> "subprocess.Popen[bytes]":
        settings = self._settings
        brief = msgspec.json.encode(
            r.Brief(settings.interval, self.gpus, self._expected, settings.ignore_devices)
        )
        # It finds modules where this process does, and none in the job's directory.
        path = os.pathsep.join(entry for entry in sys.path if os.path.isabs(entry))
        return subprocess.Popen(
            [sys.executable, "-W", "ignore", "-m", "torchpass_launcher.health.nvml_probe", brief],
            stdin=self._hurry_in,
            stdout=subprocess.PIPE,
            cwd="/",
            env={**self._env, "PYTHONPATH": path},
            start_new_session=True,
        )

    def _answers(self, probe: "subprocess.Popen[bytes]") -> Iterator[r.Answer]:
        assert probe.stdout
        pipe, rest = probe.stdout.fileno(), b""
        while True:
            patience = intervals(self._settings.interval + self._settings.probe_timeout)
            if not any(is_ready(pipe, seconds) for seconds in patience):
                raise TimeoutError
            if not (chunk := os.read(pipe, 1 << 16)):
                return
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                with suppress(msgspec.DecodeError):  # The driver may print, too.
                    yield msgspec.json.decode(line, type=r.Answer)

    def _take(self, answer: r.Found | r.Event | r.Round) -> bool:
        """Whether there is something new to look at."""
        match answer:
            case r.Found(gpus) if self.gpus is None:
                policy, interval = Policy(self._settings), self._settings.interval
                self._signs = {gpu.name: GpuSigns(gpu, policy, interval) for gpu in gpus}
                for gpu in gpus if self._from_boot else ():
                    self._signs[gpu.name].take_reading(r.Reading(gpu.name, uncorrected=0), 0.0)
                self.gpus = gpus
            case r.Event():
                self._signs[answer.gpu].take_event(answer, time.monotonic())
            case r.Round():
                self._round = answer
                for reading in answer.readings:
                    self._signs[reading.gpu].take_reading(reading, answer.began)
        return not isinstance(answer, r.Found)

    def _look(self, *more: Sign) -> Look:
        now = time.monotonic()
        signs = [sign for each in self._signs.values() for sign in each.current(now)]
        return Look(now if more else self._round.began, (*signs, *more), self._round.gaps)
