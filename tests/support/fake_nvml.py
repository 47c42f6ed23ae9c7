"""Gives nodes GPUs that do as a test says, behind the real pynvml. fake_nvml.c reads these files."""

import subprocess
import time
from pathlib import Path

from support.waiting import wait_until

NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, LOST, RESET_REQUIRED, MISMATCH, UNKNOWN = (
    f"!{code}" for code in (3, 4, 9, 15, 16, 18, 999)
)
_XID, _UNCORRECTED = 8, 2
_HEALTHY = {
    "init": 0,
    "model": "NVIDIA H100",
    "corrected": 0,
    "uncorrected": 0,
    "rows": 0,
    "pending": 0,
    "sram": 0,
    "temperature": 50,
    "slowdown_temperature": 90,
    "clock_reasons": 0,
    "event_types": 0xFF,
    "field230_0": 0,
    "field91_0": 2,
    "link0": 1,
    "link1": 1,
}


def rising(per_second):
    return f"+{per_second} {time.time()}"


class FakeNvml:
    def __init__(self, directory, nodes, gpus=1, old_driver=False):
        """An old driver has only the calls that have since been deprecated, and a new one lacks those."""
        self.directory = Path(directory)
        self.directory.mkdir(exist_ok=True)
        source, library = Path(__file__).with_suffix(".c"), self.directory / "libnvidia-ml.so.1"
        options = ["-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{library.name}"]
        options += [f'-DDIRECTORY="{self.directory}"', *["-DOLD_DRIVER"] * old_driver]
        subprocess.run(["cc", *options, "-o", library, source], check=True)
        self.env = {
            "LD_LIBRARY_PATH": str(self.directory),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        }
        for node in nodes:
            (self.directory / node).mkdir()
            (self.directory / node / "events").touch()
            for gpu in range(gpus):
                self.set(node, gpu, uuid=f"GPU-{gpu}{node}", **_HEALTHY)

    def install(self, cluster):
        """From `write_system_config` on, the hosts' loader finds it as it would a real driver's library."""
        cluster.run(
            ["ldconfig", "-X", "-C", cluster.directory / "etc/ld.so.cache", self.directory], user="root"
        )

    def set(self, node, gpu=0, **values):
        for key, value in values.items():
            draft = self.directory / node / "draft"
            draft.write_text(str(value))
            draft.replace(draft.with_name(f"{gpu}.{key}"))

    def remove_last(self, node):
        """NVML no longer lists that node's last GPU."""
        max((self.directory / node).glob("*.uuid"), key=lambda path: int(path.stem)).unlink()

    def hold_after_a_clean_reading(self, node):
        """Returns with the probe in a round that began after this call, past the ECC counters."""
        for key, other in (("temperature", "field230_0"), ("field230_0", "temperature")) * 2:
            marker = self.directory / node / f"hung.0.{other}"
            marker.unlink(missing_ok=True)
            self.set(node, **{other: "hang", key: _HEALTHY[key]})
            wait_until(marker.exists, "the probe to hang")

    def raise_xid(self, node, code, gpu=0):
        self._raise(node, gpu, _XID, code)

    def raise_uncorrected_error(self, node, gpu=0):
        self._raise(node, gpu, _UNCORRECTED, 0)
        self.set(node, gpu, uncorrected=1)

    def _raise(self, node, gpu, kind, data):
        with open(self.directory / node / "events", "a") as events:
            events.write(f"{gpu} {kind} {data}\n")
