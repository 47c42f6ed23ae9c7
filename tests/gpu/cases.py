"""The cases of `make test-gpu`. Result files know them by these names, so a name must not change."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    title: str
    test: str
    """Relative to the tests' folder."""
    seconds: int = 180
    """After this long it has failed."""
    is_timed: bool = False
    """It then has the machine to itself."""


_FAULTS = "gpu/test_faults.py::test_"
_THREE_FAULTS = _FAULTS + "a_move_a_kill_and_a_freeze"

# The slowest starts first.
QUICK = {
    "compile": Case("DDP under `torch.compile`: a move and a kill", _FAULTS + "compile", 300),
    "torchrun": Case("Two runs under plain torchrun agree", _FAULTS + "torchrun_repeats_itself"),
    "fsdp2": Case("FSDP2: a move, a kill and a frozen rank", _THREE_FAULTS + "[fsdp2]"),
    "ddp": Case("DDP: a move, a kill and a frozen rank", _THREE_FAULTS + "[ddp]"),
    "hsdp": Case("HSDP: a move, a kill and a frozen rank", _THREE_FAULTS + "[hsdp]"),
    "stall": Case(
        "A stall that only the collective's timeout shows",
        _FAULTS + "a_stall_that_only_the_collectives_timeout_shows",
    ),
    "transparent": Case("`--transparent`: a move and a kill", _FAULTS + "transparent"),
    "fabric": Case("State goes over the job's backend: a move and a lost node", _FAULTS + "the_fabric"),
    "illegal_access": Case("An illegal memory access", _FAULTS + "an_illegal_memory_access"),
    "snapshot": Case(
        "A snapshot of tensors that are overwritten at once",
        "gpu/test_device.py::test_a_snapshot_is_exact_and_takes_no_room_on_the_gpu",
    ),
    "nvml": Case("The health watcher on real NVML", "gpu/test_device.py::test_the_watcher_on_real_nvml"),
    "step_time": Case("Step time against torchrun", "gpu/test_measurements.py::test_step_time", 180, True),
    "restore_time": Case("The time of a restore", "gpu/test_measurements.py::test_restore_time", 240, True),
}

# The title, the features of layouts.py, the nodes, and the ranks on each.
LAYOUTS = {
    "ddp_hook": ("DDP with a static graph and a hook", "static_graph unused hook", 3, 1),
    "zero": ("ZeroRedundancyOptimizer", "zero", 3, 1),
    "validation": ("FSDP2 with a validation pass", "fsdp2 validate", 3, 1),
    "tensor": ("Tensor parallel", "tensor", 4, 1),
    "fsdp_tp": ("Tensor parallel with FSDP2", "fsdp_tp", 2, 2),
    "pipeline": ("Pipeline, 1F1B", "pipeline", 3, 1),
    "interleaved": ("Pipeline, interleaved 1F1B", "pipeline interleaved", 2, 1),
    "pp_dp_tp": ("Pipeline with FSDP2 and tensor parallel", "pp_dp_tp", 4, 2),
    "experts": ("Expert parallel", "experts", 3, 1),
}

FURTHER = {
    "warm_restart": Case("`recovery.live_swap: false`: a move and a kill", _FAULTS + "warm_restarts"),
    "long_backward": Case(
        "A kill during a survivor's long backward pass",
        _FAULTS + "a_survivor_in_a_long_backward_pass_keeps_its_process",
    ),
    **{
        name: Case(
            f"{title}: a kill, a move and a lost node",
            f"gpu/test_layouts.py::test_a_kill_a_move_and_a_lost_node[{name}]",
            240,
        )
        for name, (title, *_) in LAYOUTS.items()
    },
    "names": Case("The CUDA and NCCL names that the library uses", "unit/library/test_cuda_names.py"),
}

CASES = QUICK | FURTHER
SETS = {"quick": QUICK, "further": FURTHER, "all": CASES}
