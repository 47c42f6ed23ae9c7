"""`torchpass verify` in an allocation uses its real nodes, and leaves the allocation as it was."""

import json

import pytest

from support.training import SCRIPTS


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.nodes(3)
def test_it_rehearses_on_the_nodes_and_restores_their_own_disks_also_if_interrupted(cluster):
    text = (SCRIPTS / "verified.py").read_text()
    local = 'with open("/dev/shm/cache.txt", "w") as cache:\n    cache.write("changed")\nstarted ='
    script = cluster.write("verified.py", text.replace("started =", local))
    # Without --no-kill, with which a real job would hand a lost node back.
    job = cluster.sbatch(
        f"""
        srun sh -c 'echo $SLURMD_NODENAME > /dev/shm/cache.txt'
        mkdir verify-out && echo mine > verify-out/old.pt
        torchpass verify --steps 1000000 {script} verify-out endless &
        while [ -e verify-out/old.pt ] && kill -0 $!; do sleep 0.2; done
        kill $!; wait $!; interrupted=$?
        torchpass verify --json --steps 4 {script} verify-out > verdict.json
        echo "status $interrupted $?; left $(ls verify-out) $(cat verify-out/old.pt)"
        echo "disks" $(srun cat /dev/shm/cache.txt | sort)
        tr -d '\\n' < verdict.json; echo
        """,
        "--nodes=3",
        "--cpus-per-task=2",
    )

    assert job.wait(840) == "COMPLETED"
    *_, status, disks, text = job.output().splitlines()
    assert (status, disks) == ("status 143 0; left old.pt mine", "disks n1 n2 n3"), job.output()
    verdict = json.loads(text)
    assert verdict["world_size"] == 2
    assert [row["rung"] for row in verdict["faults"]] == ["live_swap"] * 3 + ["requeue"]
