"""Submits a protected job with submitit, and waits for it: `python with_submitit.py train.py [ARGS]`."""

import signal
import subprocess
import sys

import submitit

NODES, SPARES, GPUS = 2, 1, 1


def train(arguments: list[str]) -> None:
    # submitit ignores SIGTERM, and would take a requeue for the job's failure.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    layout = ["--spares", str(SPARES), "--nproc-per-node", str(GPUS)]
    subprocess.run(["torchpass-run", *layout, *arguments], check=True)


if __name__ == "__main__":
    executor = submitit.SlurmExecutor(folder="logs")
    executor.update_parameters(
        time=60,
        gpus_per_node=GPUS,
        cpus_per_task=2,
        stderr_to_stdout=True,
        use_srun=False,  # torchpass-run calls srun itself.
        additional_parameters={
            "nodes": NODES + SPARES,  # With its own `nodes`, submitit would wait for a result from each.
            "no-kill": True,
            "signal": "B:CONT@60",  # In place of submitit's USR2, which would kill the ranks.
        },
    )
    job = executor.submit(train, sys.argv[1:])
    print(job.job_id, flush=True)
    job.result()
