"""How each system is started on the test cluster. The peers get every advantage that they can use."""

import shlex
from dataclasses import dataclass
from pathlib import Path

WORKLOAD = Path(__file__).resolve().with_name("workload")
PEERS = WORKLOAD.parents[1] / ".venv-bench"

_PYTHON = PEERS / "bin/python"


@dataclass(frozen=True)
class System:
    name: str
    nodes: int
    script: str
    """A batch script, which finds the workload's arguments in $ARGS, and a number for a port in $PORT."""
    keeps_batch: bool = True


def torchpass(flags: str = "", per_node: int = 1, script: str = "train.py") -> System:
    line = f"torchpass-run --spares 1 --nproc-per-node {per_node} {flags} {WORKLOAD}/{script} $ARGS"
    return System("torchpass", 3, line)


def torchrun(per_node: int = 1) -> System:
    """The fault-free reference, on as many training nodes as torchpass. Static rendezvous is the quickest."""
    meeting = "--nnodes 2 --node-rank $SLURM_NODEID --master-addr $HEAD --master-port $PORT"
    line = f"torchrun {meeting} --nproc-per-node {per_node} {WORKLOAD}/train.py $ARGS"
    return System("torchrun, no faults", 2, _on_each_node(line))


def torchrun_restart() -> System:
    return _restarting("torchrun, checkpoint restart", "torchrun")


def ft_launcher() -> System:
    launcher = f"PYTHONPATH={WORKLOAD.parents[1]} {_PYTHON} -m nvidia_resiliency_ext.fault_tolerance.launcher"
    return _restarting("nvidia-resiliency-ext, ft_launcher", launcher)


def in_process(faults: int) -> System:
    """Each fault uses up a process, so there is a warm spare for each."""
    line = (
        f"RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR=$HEAD MASTER_PORT=$PORT "
        f"{_PYTHON} {WORKLOAD}/train_in_process.py $ARGS || true"
    )
    options = f"--ntasks={2 + faults} --overcommit --distribution=cyclic"
    return System("nvidia-resiliency-ext, in-process", 3, _on_each_node(line, options))


def torchft(keeps_batch: bool) -> System:
    needed = 2 if keeps_batch else 1
    lighthouse = (
        f"{PEERS}/bin/torchft_lighthouse --bind 0.0.0.0:$PORT --min_replicas {needed} "
        "--quorum_tick_ms 20 --heartbeat_timeout_ms 300 --join_timeout_ms 1000"
    )
    replica = (
        f"export MIN_REPLICAS={needed} TORCHFT_LIGHTHOUSE=http://$HEAD:$PORT; "
        f"until {_PYTHON} {WORKLOAD}/train_torchft.py $ARGS; do [ $? = 137 ] || exit 1; done"
    )
    script = f"{lighthouse} 2>/dev/null &\n{_on_each_node(replica)}"
    return System(f"torchft, {'full batch' if keeps_batch else 'degraded'}", 2, script, keeps_batch)


def peers(faults: int) -> list[System]:
    return [torchrun_restart(), in_process(faults), torchft(True), torchft(False), ft_launcher()]


def _restarting(name: str, launcher: str) -> System:
    """Both workers are under one launcher, so that a restart needs no rendezvous between nodes."""
    meeting = "--nnodes 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:$PORT"
    flags = "--nproc-per-node 2 --max-restarts 10 --monitor-interval 0.05"
    return System(name, 1, f"{launcher} {meeting} {flags} {WORKLOAD}/train.py $ARGS")


def _on_each_node(line: str, options: str = "") -> str:
    return f"HEAD=$SLURMD_NODENAME srun --no-kill -K0 --wait=0 {options} bash -c {shlex.quote(line)}"
