"""Runs a batch script in real bash, with stand-ins for Slurm and for the launchers."""

import subprocess
from pathlib import Path

_SRUN = 'while [[ $1 == -* ]]; do [[ $1 == -[Nnw] || $1 == --jobid ]] && shift; shift; done; exec "$@"'
_LAUNCHER = r"""printf '%s\0' "$@" | sed -z -n '/\.py$/,$p' | tr '\0' '|' >>seen; echo $ACCUMULATE >>seen
cat *.json >>seen 2>/dev/null; true"""


def training_sees(text, nodes, tasks_per_node=1):
    """The training's arguments, its $ACCUMULATE and its JSON files, in a job of that size."""
    programs = {"srun": _SRUN, "scontrol": f"seq -f n%g {nodes}"}
    programs |= dict.fromkeys(("torchrun", "torchpass-run", "accelerate", "python"), _LAUNCHER)
    Path("bin").mkdir(exist_ok=True)
    for name, code in programs.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{code}\n")
        Path("bin", name).chmod(0o755)
    for file in Path().glob("*.json"):
        file.unlink()
    Path("seen").write_text("")
    env = {"PATH": f"{Path('bin').resolve()}:/usr/bin:/bin", "SLURM_JOB_ID": "7"}
    env |= {
        "SLURM_NNODES": str(nodes),
        "SLURM_JOB_NUM_NODES": str(nodes),
        "SLURM_NTASKS": str(nodes * tasks_per_node),
    }
    subprocess.run(["bash", "-e", "-c", text], env=env, check=True, capture_output=True)
    seen = Path("seen").read_text()
    assert seen
    return seen
