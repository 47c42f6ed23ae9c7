"""The script's own use of stores, in a process of its own since torch's classes are patched."""

import subprocess
import sys

from support.local_job import clean_environment

SCRIPT = """
import copy, pickle, sys
from datetime import timedelta
import msgspec, numpy, pytest, torch.distributed as dist
from torchpass_hpc.comms import errors
from torchpass_hpc.comms.stores import STORES

restarts, refusals = [], []
service = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
STORES.follow(False, restarts.append, refusals.append)
dist.init_process_group("gloo", f"file://{sys.argv[1]}/meeting", rank=0, world_size=1)
store = dist.PrefixStore("mine", dist.distributed_c10d._get_default_store())
STORES.note_default(store)
STORES.in_setup = False

store.multi_set(["a", "gone"], ["1", "2"])
store.append("a", b"2")
store.set("bytes", bytearray([255]))
store.delete_key("gone")
store.compare_set("first", "", "won"), store.compare_set("first", "", "lost")
store.add("count", 3), store.add("count", numpy.int64(4))
saved = copy.deepcopy(STORES.capture())
store.add("count", 100), store.set("later", "")
for _ in range(2):
    STORES.restore(saved)
    STORES.move_to(dist.HashStore())
    assert store.multi_get(["a", "first"]) == [b"12", b"won"] and store.add("count", 0) == 7
    assert not store.check(["gone"]) and not store.clone().check(["later"])
    assert store.get("bytes") == bytes([255])

STORES.move_to(altered := dist.HashStore())
altered.set("torchpass/log/0", pickle.dumps(saved.writes))
with pytest.raises(msgspec.DecodeError):
    store.get("a")
STORES.move_to(dist.HashStore())

with pytest.raises(dist.DistStoreError) as timed_out:
    store.wait(["never"], timedelta(milliseconds=1))
assert errors.classify(timed_out.value) is None
looks = iter([False, False, True])
errors.is_aborted = lambda: next(looks, True)
with pytest.raises(dist.DistBackendError):
    store.get("never")

dist.TCPStore("127.0.0.1", service.port).set("metric", "1")
assert restarts == refusals == []
dist.FileStore(f"{sys.argv[1]}/own", -1).add("count", 1)
assert "the FileStore" in refusals.pop()
served = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
dist.TCPStore("127.0.0.1", served.port).set("key", "1")
assert "serves a TCPStore" in restarts.pop() and f"port {served.port}" in refusals.pop()

from torchpass_hpc.search.codecs.variables import Roots
from torchpass_hpc.search.script_state import ScriptState

def start():
    stores = dist.HashStore(), dist.PrefixStore("a", dist.PrefixStore("b", dist.HashStore()))
    program = ScriptState(lambda: Roots(stores=stores))
    program.end_setup([])
    return program, stores

program, stores = start()
for each in stores:
    each.queue_push("work", "1"), each.queue_push("work", "2")
saved = copy.deepcopy(program.capture())
for each in stores:
    assert each.queue_pop("work", False) == b"1"
    each.queue_push("later", "3")
for is_new_process in (False, True):
    if is_new_process:
        STORES.queue_names.clear()
        program, stores = start()
    program.restore(saved)
    for each in stores:
        assert [each.queue_pop("work", False) for _ in range(each.queue_len("work"))] == [b"1", b"2"]
        assert not each.queue_len("later")
"""


def test_the_jobs_store_goes_back_to_a_snapshot_and_private_ones_are_refused(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    done = subprocess.run(command, env=clean_environment(tmp_path), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
