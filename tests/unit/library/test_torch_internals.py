"""Pins what `comms` and `parallel` rely on in torch, so that a release that changes it fails here by name."""

import inspect
import threading
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torchpass_hpc.comms import backends, gloo, intercept, releases
from torchpass_hpc.parallel import ddp
from torchpass_hpc.parallel.ddp import BackwardPasses

TIMEOUT = timedelta(seconds=60)


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_every_collective_of_the_dispatcher_is_intercepted():
    operations = {name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")}
    assert operations - {"check_for_nan"} == set(intercept.OPERATIONS)


def test_groups_are_made_by_the_helper_and_kept_in_the_world(group):
    names = set(inspect.signature(c10d._new_process_group_helper).parameters)
    assert names >= {"group_size", "global_ranks_in_group", "backend", "timeout"}
    assert c10d._world.pg_names[group] == group.group_name
    assert c10d._world.pg_map[group][1] is c10d._get_process_group_store(group)
    assert c10d._world.group_count == 1
    assert "group_src" in inspect.signature(c10d.broadcast_object_list).parameters


def test_a_group_takes_more_backends_than_it_has_types_and_leaks_none(group):
    kinds = backends.kinds_of("gloo")
    assert backends.obstacle(kinds) == ""
    process = psutil.Process()
    before = process.num_threads(), process.num_fds()
    for _ in range(300):
        backend = gloo.connect(dist.HashStore(), "link", [0], 0, TIMEOUT)
        backends.install(group, kinds, {"gloo": backend})
    assert group._get_backend(torch.device("cpu")) is backend
    dist.all_reduce(torch.ones(1))
    assert process.num_threads() <= before[0] + 3 and process.num_fds() <= before[1] + 3


def test_a_backward_pass_calls_back_only_if_it_is_to_end_in_a_collective(group, monkeypatch):
    wrapper = torch.nn.parallel.DistributedDataParallel
    monkeypatch.setattr(wrapper, "__init__", wrapper.__init__)
    passes, calls = BackwardPasses(), []
    model = wrapper(torch.nn.Linear(2, 2))
    with torch.inference_mode():
        passes.call_during(lambda: calls.append(None))
    with model.no_sync():
        model(torch.ones(2)).sum().backward()
    assert not calls
    model(torch.ones(2)).sum().backward()
    assert len(calls) == 2


def test_a_backend_is_judged_by_its_type_and_not_by_its_name(group):
    assert backends.obstacle_in(group, {"cpu": "gloo"}) == ""
    assert "nccl backend is a ProcessGroupGloo" in backends.obstacle_in(group, {"cpu": "nccl"})


def test_a_group_holds_no_hook_that_a_swap_leaves_out():
    hooks = {name for name in vars(c10d) if name.endswith("Hook") and hasattr(vars(c10d)[name], "attach")}
    assert hooks <= {"FlightRecorderHook", "HealthCheckHook", "NanCheckHook"}  # The last knows no backend.


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="needs torch 2.14")
def test_reconfigure_still_needs_the_store_that_a_swap_closes(monkeypatch):
    """One of the reasons why `backends.install` does not use it."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    backend = dist.ProcessGroupGloo(store := dist.HashStore(), 0, 1, TIMEOUT, enable_reconfigure=True)
    options, keys = c10d.ReconfigureOptions(), store.num_keys()
    options.uuid, options.handles = 1, [backend.get_reconfigure_handle()]
    backend.reconfigure(options).wait()
    assert store.num_keys() > keys and not hasattr(options, "store")


@pytest.mark.parametrize(
    ("version", "told", "obstacle"),
    [
        ("2.16.1+cu132", None, ""),
        ("2.16.0a0+1a2b3c.nv27.01", None, "not a tested release"),
        ("2.17.0", "2.17.0 passed", ""),
        ("2.17.0", "2.17.0 failed", "has failed the self-check"),
        ("2.17.0", "2.18.0 passed", "ran on the launcher's torch"),
    ],
)
def test_an_untested_release_needs_its_own_self_check(monkeypatch, version, told, obstacle):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setenv("TORCHPASS_SELF_CHECK", told or "")
    assert obstacle in releases.obstacle() and bool(releases.obstacle()) == bool(obstacle)


def test_other_backends_are_an_obstacle():
    assert "the script uses ucc" in backends.obstacle(backends.kinds_of("cpu:gloo,cuda:ucc"))


def test_severing_frees_a_collective_whose_peer_never_comes(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, peers = dist.HashStore(), []
    peer = threading.Thread(
        target=lambda: peers.append(dist.ProcessGroupGloo(dist.PrefixStore("x", store), 1, 2))
    )
    peer.start()
    backend = gloo.connect(store, "x", [0, 1], 0, TIMEOUT)
    work = backend.allreduce([torch.ones(1)])
    peer.join()
    gloo.shut_down_sockets()
    with pytest.raises(RuntimeError, match=r"closed|reset|pipe"):
        work.wait()


def test_ddp_takes_any_bucket_layout_and_can_be_put_back_before_its_rebuild(group, monkeypatch):
    monkeypatch.setattr(
        torch.nn.parallel.DistributedDataParallel, "__init__", ddp.DistributedDataParallel.__init__
    )
    wrappers = ddp.DdpWrappers(pytest.fail)
    model = ddp.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)))
    (first,) = wrappers.capture()

    wrappers.restore([ddp.WrapperState([[3], [0, 2], [1]], True, True)])
    model(torch.ones(2)).sum().backward()
    assert wrappers.settle() and wrappers._read_buckets(model) == [[3], [0, 2], [1]]

    wrappers.restore([first])
    assert wrappers._read_buckets(model) == first.buckets
    model(torch.ones(2)).sum().backward()
    assert wrappers.settle() and model._has_rebuilt_buckets
    assert not wrappers.has_uneven_inputs()


@pytest.mark.skipif(
    not hasattr(ddp.DistributedDataParallel, "finalize_backward"), reason="needs make test-torch TORCH=2.16"
)
@pytest.mark.parametrize("options", [{}, {"static_graph": True}, {"lazy_bucket_allocation": True}], ids=str)
def test_ddp_gets_back_whether_its_backward_pass_is_finalized_by_hand(group, monkeypatch, options):
    wrapper = ddp.DistributedDataParallel
    monkeypatch.setattr(wrapper, "__init__", wrapper.__init__)
    wrappers, model = ddp.DdpWrappers(pytest.fail), wrapper(torch.nn.Linear(2, 1, bias=False), **options)

    def train():
        for _ in range(3):
            model.zero_grad()
            model(torch.ones(2)).sum().backward()
            model.finalize_backward()
            assert model.module.weight.grad.tolist() == [[1, 1]]
            wrappers.settle()

    model.require_manual_backward_finalization = True
    train()
    saved = wrappers.capture()
    model.require_manual_backward_finalization = False
    model(torch.ones(2)).sum().backward()
    wrappers.restore(saved)
    train()
    model(torch.ones(2)).sum().backward()  # A failure comes before it is finalized.
    wrappers.restore(saved)
    train()
    wrappers.restart_static_graphs()
    train()


def test_a_scaler_keeps_its_unscaling_where_it_is_cleared():
    assert torch.amp.GradScaler("cpu")._per_optimizer_states == {}
