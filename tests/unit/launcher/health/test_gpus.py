"""The watcher reads GPUs through the real pynvml, from a libnvidia-ml.so.1 that the tests script."""

import ctypes.util
import json
import os
import signal
import subprocess
import sys

import psutil
import pynvml
import pytest

from support import fake_nvml
from support.fake_nvml import FakeNvml, rising
from support.waiting import has_ended, wait_until
from torchpass_launcher.health.nvml_devices import read_fabric

# In a process of its own, since the loader reads LD_LIBRARY_PATH only at the start.
WATCH = """
import msgspec, os, sys, threading
from torchpass_launcher.config.settings import HealthSettings
from torchpass_launcher.health.watcher import Watcher

def show():
    view = [watcher.findings(), watcher.gaps(), watcher.gpus, watcher.has_looked()]
    view += [{name: getattr(watcher.gpu_source, name) for name in ("has_gpus", "is_blind", "lacks_driver")}]
    os.write(1, msgspec.json.encode(view) + b"\\n")

watcher = Watcher(msgspec.json.decode(sys.argv[1], type=HealthSettings), "n1", os.environ, show)
watcher.start()
threading.Event().wait()
"""
SUSTAINED = (
    "ecc_corrected",
    "nvlink_errors",
    "nvlink_down",
    "fabric_degraded",
    "hw_slowdown",
    "temperature",
    "temperature_trend",
)


class Watching:
    def __init__(self, directory, env, **settings):
        policy = [{"name": name, "sustain": 0.4} for name in SUSTAINED]
        self._path = directory / "views"
        with open(self._path, "w") as views:
            arguments = [
                sys.executable,
                "-c",
                WATCH,
                json.dumps({"interval": 0.05, "policy": policy} | settings),
            ]
            self.process = subprocess.Popen(arguments, env=os.environ | env, stdout=views)
        wait_until(lambda: self._views() and self._views()[-1][3], "the first look")

    def _views(self):
        return [json.loads(line) for line in self._path.read_text().split("\n")[:-1]]

    def findings(self):
        return {(each["signal"], each["subject"]): each for each in self._views()[-1][0]}

    def actions(self):
        return {key: finding["action"] for key, finding in self.findings().items()}

    def gaps(self):
        return self._views()[-1][1]

    def gpus(self):
        return self._views()[-1][2]

    def flags(self):
        return {name for name, is_set in self._views()[-1][4].items() if is_set}

    def let_look(self, times=3):
        seen = len(self._views())
        wait_until(lambda: len(self._views()) >= seen + times, "more looks")

    def probes(self):
        return psutil.Process(self.process.pid).children()


@pytest.fixture
def watch(tmp_path):
    started = []

    def start(nvml, env=None, **settings):
        started.append(Watching(tmp_path, nvml.env | (env or {}), **settings))
        return started[-1]

    yield start
    for each in started:
        each.process.kill()
        each.process.wait()


def test_each_signal_is_found_on_its_gpu_and_old_damage_is_not(tmp_path, watch):
    faults = [
        ("ecc_corrected", "move", {"corrected": rising(10**4)}),
        ("ecc_uncorrected", "fail", {"uncorrected": 6}),
        ("row_remap_failed", "move", {"remap_failed": 1}),
        ("memory_repair", "log", {"rows": 10}),
        ("temperature", "move", {"temperature": 88}),
        ("hw_slowdown", "move", {"clock_reasons": 0x48}),
        ("nvlink_errors", "move", {"field163_1": rising(100)}),
        ("nvlink_errors", "move", {"field208_0": rising(100)}),
        ("nvlink_down", "move", {"link0": 0}),
        ("gpu_lost", "fail", {"every": fake_nvml.LOST}),
        ("gpu_reset", "fail", {"field230_0": 1}),
        ("gpu_reset", "fail", {"every": fake_nvml.RESET_REQUIRED}),
        ("gpu_drain", "move", {"field230_0": 4}),
        ("sram_threshold", "move", {"sram": 1}),
        ("retired_pages", "move", {"pages": 40}),
    ]
    old, healthy = len(faults) - 1, len(faults)
    nvml = FakeNvml(tmp_path, ["n1"], gpus=len(faults) + 1)
    for gpu in range(healthy + 1):
        nvml.set("n1", gpu, corrected=7, uncorrected=5, rows=9, link1=0, field163_1=3, field208_0=0)
    nvml.set("n1", old, rows=fake_nvml.NOT_SUPPORTED, pages=30)
    nvml.raise_xid("n1", 79)
    watching = watch(nvml)
    watching.let_look(15)
    assert (watching.findings(), watching.gaps()) == ({}, [])

    for gpu, (_, _, values) in enumerate(faults):
        nvml.set("n1", gpu, **values)
    # Counters that are reset, a power cap and software's own slowdown.
    nvml.set("n1", healthy, corrected=0, uncorrected=0, clock_reasons=0x24)
    expected = {(name, str(gpu)): action for gpu, (name, action, _) in enumerate(faults)}
    expected["memory_repair", str(old)] = "log"
    wait_until(lambda: watching.actions() == expected, "every signal, and no other")
    tainting = [key for key, finding in watching.findings().items() if finding["tainted_since"]]
    assert tainting == [("ecc_uncorrected", "1")]
    assert watching.findings()["gpu_lost", "9"]["text"] == "GPU 9 (GPU-9n1) has fallen off the bus"


def test_xids_arrive_between_rounds_and_only_from_the_jobs_own_gpus(tmp_path, watch):
    nvml = FakeNvml(tmp_path, ["n1"], gpus=5)
    nvml.set("n1", 0, uuid=fake_nvml.NO_PERMISSION)
    nvml.set("n1", 3, clique=12)
    policy = [{"name": "xid_109", "action": "move"}, {"name": "xid_63", "action": "ignore"}]
    watching = watch(nvml, {"CUDA_VISIBLE_DEVICES": "GPU-3, 0,MIG-4n1"}, interval=3600, policy=policy)
    found = [(gpu["name"], gpu["uuid"], gpu["nvlink_domain"]) for gpu in watching.gpus()]
    assert found == [
        ("GPU-3", "GPU-3n1", "07" * 16 + ".12"),
        ("0", "GPU-1n1", ""),
        ("MIG-4n1", "GPU-4n1", ""),
    ]

    nvml.raise_xid("n1", 79, gpu=2)
    for code in (13, 31, 43, 45, 63, 94, 109, 119):
        nvml.raise_xid("n1", code, gpu=1)
    nvml.raise_xid("n1", 48, gpu=3)
    wait_until(lambda: ("xid_48", "GPU-3") in watching.findings(), "the last Xid")
    assert watching.actions() == {
        **{(f"xid_{code}", "0"): "log" for code in (13, 31, 43, 45, 94)},
        ("xid_109", "0"): "move",
        ("xid_119", "0"): "fail",
        ("xid_48", "GPU-3"): "fail",
    }


def test_a_hung_or_killed_probe_is_replaced_and_the_baseline_stays(tmp_path, watch):
    nvml = FakeNvml(tmp_path, ["n1"])
    watching = watch(nvml, probe_timeout=3)
    wait_until(watching.gpus, "the GPUs")
    watching.let_look()
    (first,) = watching.probes()

    nvml.set("n1", field230_0="hang")
    wait_until(lambda: watching.actions() == {("driver_hang", ""): "log"}, "the hang")
    wait_until(lambda: not first.is_running(), "the probe to be ended")
    nvml.set("n1", uncorrected=1, field230_0=0)
    wait_until(lambda: watching.actions() == {("ecc_uncorrected", "0"): "fail"}, "the error of that time")

    (second,) = watching.probes()
    nvml.set("n1", uuid="GPU-another")
    second.send_signal(signal.SIGKILL)
    wait_until(lambda: ("gpu_lost", "0") in watching.findings(), "the GPU to be missed by its UUID")
    (third,) = watching.probes()
    watching.process.kill()
    wait_until(lambda: has_ended(third.pid), "it to follow")


@pytest.mark.parametrize(
    ("values", "visible", "gap"),
    [
        ({"init": fake_nvml.DRIVER_NOT_LOADED}, "0", "GPUs are not watched: Driver Not Loaded"),
        ({"init": fake_nvml.UNKNOWN}, "0", "GPUs are not watched: Unknown Error"),
        ({"corrected": fake_nvml.NOT_SUPPORTED}, "0,1", "NVML does not report ECC errors (Not Supported)"),
        ({"temperature": fake_nvml.UNKNOWN}, "0", "NVML does not report temperature (Unknown Error)"),
        ({"event_types": 0}, "0", "NVML does not report Xid events"),
        ({}, "GPU-", "CUDA_VISIBLE_DEVICES has GPU-, which names no single GPU"),
        ({"model": "NVIDIA T400"}, "1", "Set CUDA_DEVICE_ORDER=PCI_BUS_ID"),
    ],
)
def test_what_cannot_be_watched_is_no_fault(tmp_path, watch, values, visible, gap):
    nvml = FakeNvml(tmp_path, ["n1"], gpus=2)
    nvml.set("n1", **values)
    watching = watch(nvml, {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": ""})
    (said,) = wait_until(watching.gaps, "the gap")
    assert gap in said
    assert watching.findings() == {}


def test_a_fabric_that_is_not_up_is_found_and_no_fabric_is_no_fault(tmp_path, watch):
    states = [
        ("fabric_down", {"fabric_state": 1}),
        ("fabric_down", {"fabric_state": 2}),
        ("fabric_down", {"fabric_status": 23}),
        ("fabric_down", {"fabric_mask": 0x199}),
        ("fabric_down", {"fabric_mask": 0x5AA}),
        ("fabric_down", {"fabric_summary": 2}),
        ("fabric_degraded", {"fabric_mask": 0x1A9}),
        (None, {"fabric_mask": 0x1AA, "fabric_summary": 1}),
        (None, {"fabric_state": 0, "fabric_status": 999}),
        (None, {"fabric_status": 3}),
        (None, {"clique": fake_nvml.NOT_SUPPORTED}),
        (None, {"fabric_state": 1, "mig": 1}),
    ]
    nvml = FakeNvml(tmp_path, ["n1"], gpus=len(states))
    for gpu, (_, values) in enumerate(states):
        nvml.set("n1", gpu, **{"clique": 1} | values)
    watching = watch(nvml)
    expected = {(name, str(gpu)): "move" for gpu, (name, _) in enumerate(states) if name}
    wait_until(lambda: watching.actions() == expected, "every fault, and no other")
    assert watching.gaps() == []

    nvml.set("n1", 7, fabric_mask=0x19A)
    wait_until(lambda: ("fabric_down", "7") in watching.findings(), "a route that fails later")


def test_the_fabric_is_read_through_a_binding_that_takes_its_uuid_for_text(mocker):
    """As nvidia-ml-py 12.570 does."""

    numbers = [(name, ctypes.c_uint) for name in ("status", "cliqueId", "state")]

    class Info(pynvml._PrintableStructure):
        _fields_ = (("version", ctypes.c_uint), ("clusterUuid", ctypes.c_char * 16), *numbers)

    info = Info(1, b"\xff" * 16, 0, 7, 3)
    mocker.patch.object(pynvml, "c_nvmlGpuFabricInfo_v3_t", lambda: info, create=True)
    mocker.patch.object(pynvml, "nvmlDeviceGetGpuFabricInfoV")
    assert read_fabric(None).domain == "ff" * 16 + ".7"


@pytest.mark.parametrize("old_driver", [False, True])
def test_old_and_new_drivers_tell_the_same_through_different_calls(tmp_path, watch, old_driver):
    nvml = FakeNvml(tmp_path, ["n1"], gpus=3, old_driver=old_driver)
    for gpu in range(3):
        if old_driver:
            nvml.set("n1", gpu, field230_0=fake_nvml.NOT_SUPPORTED, field226_0=0, field227_0=0)
        else:
            nvml.set("n1", gpu, slowdown_temperature=fake_nvml.NOT_SUPPORTED, margin=38, field194_0=-2)
    nvml.set("n1", 0, temperature=88, margin=0)
    nvml.set("n1", 1, clique=1, fabric_state=1, **{"field226_0" if old_driver else "field230_0": 1})
    watching = watch(nvml)
    expected = {("temperature", "0"): "move", ("gpu_reset", "1"): "fail", ("fabric_down", "1"): "move"}
    wait_until(lambda: watching.actions() == expected, "the three faults")
    assert watching.findings()["temperature", "0"]["text"].endswith("is at 88 C, and slows down at 90 C")
    assert watching.gaps() == []


def in_job(visible, held=None):
    slurm = {"SLURM_JOB_ID": "811"} | ({"SLURM_GPUS_ON_NODE": str(held)} if held else {})
    return slurm | {"CUDA_VISIBLE_DEVICES": visible}


@pytest.mark.parametrize(
    ("env", "missing", "watched"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1,2"}, ["2"], 2),
        (in_job("0,1,2", 3), ["2"], 2),
        (in_job("2", 1), ["2"], 0),
        (in_job("GPU-0n1,GPU-2n1,MIG-2n1", 3), ["GPU-2n1", "MIG-2n1"], 1),
        (in_job(None, 3), ["2"], 2),
        (in_job("0,1,2,3,4,5,6,7", 2), [], 2),
        (in_job("0", 3), [], 1),
        (in_job("1,-1,5", 2), [], 1),
        (in_job("NoDevFiles"), [], 0),
    ],
)
def test_a_gpu_that_the_job_should_have_is_missed_and_the_rest_are_watched(
    tmp_path, watch, env, missing, watched
):
    nvml = FakeNvml(tmp_path, ["n1"], gpus=2)
    del nvml.env["CUDA_VISIBLE_DEVICES"]
    watching = watch(nvml, {name: value for name, value in env.items() if value})
    assert watching.actions() == {("gpu_missing", name): "move" for name in missing}
    assert (sum(bool(gpu["uuid"]) for gpu in watching.gpus()), watching.gaps()) == (watched, [])


def test_mig_instances_are_not_counted_as_cards(tmp_path, watch):
    nvml = FakeNvml(tmp_path, ["n1"])
    nvml.set("n1", mig=1)
    del nvml.env["CUDA_VISIBLE_DEVICES"]
    assert watch(nvml, {"SLURM_GPUS_ON_NODE": "7"}).findings() == {}


BLIND = {"has_gpus", "is_blind"}


@pytest.mark.parametrize(
    ("init", "env", "found", "flags"),
    [
        (fake_nvml.DRIVER_NOT_LOADED, in_job("0", 1), ["gpu_driver"], BLIND | {"lacks_driver"}),
        (fake_nvml.MISMATCH, in_job("0", 1), ["gpu_driver"], BLIND | {"lacks_driver"}),
        (fake_nvml.NO_PERMISSION, in_job("0", 1), [], BLIND),
        (fake_nvml.DRIVER_NOT_LOADED, in_job("0"), [], BLIND),
        (fake_nvml.DRIVER_NOT_LOADED, in_job(None), [], {"is_blind"}),
        (fake_nvml.DRIVER_NOT_LOADED, in_job("", 1), [], {"is_blind"}),
    ],
)
def test_a_driver_that_does_not_load_is_a_fault_only_if_slurm_gave_gpus(
    tmp_path, watch, init, env, found, flags
):
    nvml = FakeNvml(tmp_path, ["n1"])
    nvml.set("n1", init=init)
    del nvml.env["CUDA_VISIBLE_DEVICES"]
    watching = watch(nvml, {name: value for name, value in env.items() if value is not None})
    assert ([name for name, _ in watching.findings()], watching.flags()) == (found, flags)


def test_a_lost_gpu_does_not_make_its_neighbours_look_lost_and_an_ignored_one_is_not_read(tmp_path, watch):
    nvml = FakeNvml(tmp_path, ["n1"], gpus=5)
    nvml.set("n1", 0, every=fake_nvml.LOST)
    nvml.set("n1", 3, remap_failed=1)
    nvml.set("n1", 4, remap_failed=1)
    watching = watch(nvml, {"CUDA_VISIBLE_DEVICES": "1,MIG-2n1,3,4"}, ignore_devices=["GPU-3*"])
    assert [gpu["uuid"] for gpu in watching.gpus()] == ["GPU-1n1", "GPU-2n1", "GPU-4n1"]
    assert watching.actions() == {("row_remap_failed", "4"): "move"}


def probe_once(directory, env, **health):
    (directory / "site.yaml").write_text(json.dumps({"health": {"interval": 0.05} | health}))
    env = os.environ | env | {"TORCHPASS_CONFIG": str(directory / "site.yaml"), "SLURMD_NODENAME": "n1"}
    command = [sys.executable, "-m", "torchpass_launcher.health.once"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout.splitlines()


def test_one_probe_with_no_job_says_why_it_condemns_the_node(tmp_path):
    nvml = FakeNvml(tmp_path, ["n1"], gpus=3)
    env = nvml.env | {"CUDA_VISIBLE_DEVICES": ""}
    nvml.set("n1", 0, corrected=10**6, pending=1)
    assert probe_once(tmp_path, env) == (0, ["nothing condemns this node"])

    nvml.set("n1", 1, corrected=rising(1000))
    nvml.set("n1", 2, uncorrected=1)
    health = {
        "checks": [{"name": "scratch", "command": ["test", "-d", str(tmp_path / "scratch")]}],
        "policy": [{"name": "ecc_corrected", "sustain": 0.2}],
    }
    status, (uncorrected, check, corrected) = probe_once(tmp_path, env, **health)
    assert (status, uncorrected) == (1, "GPU 2 (GPU-2n1) has had an uncorrected ECC error")
    assert check == "the check scratch exits with status 1"
    assert corrected.startswith("GPU 1 (GPU-1n1) corrects ")
    status, reasons = probe_once(tmp_path, env, **health, log_only=True)
    assert (status, reasons[:2]) == (0, [uncorrected, check])


def test_one_probe_neither_condemns_for_a_run_that_it_cannot_wait_for_nor_leaves_it_behind(tmp_path):
    script = "test -e pid && echo $$ >pid && exec sleep 600; touch pid; exit 1"
    program = f"""
from torchpass_launcher.config.settings import HealthCheck, HealthSettings, Settings
from torchpass_launcher.health import once
once._DEADLINE = 5
check = HealthCheck("slow", ("sh", "-c", {script!r}), 600)
print(once.reasons_to_drain(Settings(health=HealthSettings(interval=0.05, checks=(check,)))))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[]\n"
    assert "the results of slow have not come twice" in done.stderr
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())), "the check to be ended")


def test_a_gpu_that_is_off_the_bus_at_the_launch_is_missed_by_its_uuid(tmp_path, watch):
    nvml = FakeNvml(tmp_path, ["n1"], gpus=2)
    nvml.set("n1", 1, every=fake_nvml.LOST)
    watching = watch(nvml, {"CUDA_VISIBLE_DEVICES": "GPU-0n1,GPU-1n1"})
    wait_until(lambda: watching.actions() == {("gpu_lost", "GPU-1n1"): "fail"}, "the loss")


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has a driver")
def test_without_a_driver_no_process_is_started(tmp_path, watch):
    watching = watch(FakeNvml(tmp_path, []), {"LD_LIBRARY_PATH": ""})
    assert watching.gaps() == ["GPUs are not watched: there is no libnvidia-ml.so.1"]
    assert (watching.findings(), watching.probes()) == ({}, [])
