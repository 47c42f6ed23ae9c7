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

from torchpass_launcher.config.health_policy import Policy
from torchpass_launcher.config.settings import HealthSettings
from torchpass_launcher.health import readings as r
from torchpass_launcher.health.findings import Look, Sign
from torchpass_launcher.health.gpu_signs import GpuSigns
from torchpass_launcher.health.patience import is_readable, slices

_LIBRARY = "libnvidia-ml.so.1"
_TRIES = 3
_DYING = r.Blind("the process that asks NVML keeps dying", may_pass=True)
_NOT_WATCHED = "GPUs are not watched"
NO_DRIVER = f"{_NOT_WATCHED}: there is no {_LIBRARY}"


class GpuSource:
    def __init__(self, settings: HealthSettings, env: Mapping[str, str], from_boot: bool = False) -> None:
        """With `from_boot`, uncorrected errors count since the driver was loaded, and not from now on."""
        self.gpus: tuple[r.Gpu, ...] | None = None
        self._settings = settings
        self._env = env
        self._from_boot = from_boot
        self._signs: dict[str, GpuSigns] = {}
        self._round = r.Round(-math.inf, (), ())
        self._hurry_in, self._hurry_out = os.pipe()
        os.set_blocking(self._hurry_out, False)

    def hurry(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._hurry_out, b"!")

    def looks(self) -> Iterator[Look]:
        try:
            ctypes.CDLL(_LIBRARY)  # Loading it does not call the driver, and spares most hosts a process.
        except OSError:
            yield Look(time.monotonic(), gaps=(NO_DRIVER,))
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
        yield self._look(gap=f"{_NOT_WATCHED}: {blind.reason}")

    def _start(self) -> "subprocess.Popen[bytes]":
        brief = msgspec.json.encode(r.Brief(self._settings.interval, self.gpus))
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
            patience = slices(self._settings.interval + self._settings.probe_timeout)
            if not any(is_readable(pipe, seconds) for seconds in patience):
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

    def _look(self, *more: Sign, gap: str = "") -> Look:
        now = time.monotonic()
        signs = () if gap else [sign for each in self._signs.values() for sign in each.current(now)]
        began = now if gap or more else self._round.began
        return Look(began, (*signs, *more), (gap,) if gap else self._round.gaps)
