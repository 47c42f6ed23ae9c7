"""Kept futures, threads and pools, and other library objects that a script makes as it trains."""

import pytest

from torchpass_hpc.search.codecs.variables import Roots, Scope
from torchpass_hpc.search.script_state import ScriptState

SCRIPT = """
import concurrent.futures, subprocess, threading, time
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncSaveResponse

done, kept, go = [], None, threading.Event()
pool = concurrent.futures.ThreadPoolExecutor(1)

def work():
    time.sleep(0.2)
    done.append(1)
    return dcp.Metadata({"entry": 7})

def result():
    return kept.result()

def started(thread):
    thread.start()
    return thread

def cancelled():
    future = concurrent.futures.Future()
    future.cancel()
    return future
"""


@pytest.fixture
def start(load):
    def run():
        module = load(SCRIPT)
        program = ScriptState(lambda: Roots({"module script": Scope(module)}))
        program.end_setup([])
        return module, program

    return run


@pytest.mark.parametrize(
    ("made", "holds"),
    [
        ("pool.submit(work)", "done == [1] and kept.result().state_dict_metadata == {'entry': 7}"),
        ("AsyncSaveResponse(pool.submit(int), pool.submit(work))", "done and kept.upload_completion.done()"),
        ("started(threading.Thread(target=work))", "done == [1] and kept.join() is None"),
        ("pool.submit(int, 'x')", "'literal' in str(kept.exception())"),
        ("cancelled()", "kept.cancelled()"),
        ("concurrent.futures.ThreadPoolExecutor(2)", "kept.submit(int, '3').result() == 3"),
        ("subprocess.CompletedProcess(['ls'], 3)", "kept.returncode == 3"),
        ("dcp.FileSystemWriter('folder')", "kept.path.name == 'folder'"),
    ],
)
def test_a_new_process_gets_it_as_it_ends(start, made, holds):
    module, program = start()
    assert program.prepare()
    program.release()
    module.kept = eval(made, vars(module))
    assert program.prepare(), program.obstacle

    second, other = start()
    other.restore(program.capture())
    assert eval(holds, vars(second))


def test_a_future_that_waits_for_the_script_is_named(start):
    module, program = start()
    module.kept = module.pool.submit(module.go.wait, 30)
    assert not program.prepare()
    assert not module.kept.done() and "`kept`" in program.obstacle
    module.go.set()
