import pytest

from torchpass_launcher.scheduler.options import asks_for_no_kill


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("#SBATCH --nodes=5 --no-kill", True),
        ("\n  # a comment\n#SBATCH -k", True),
        ("#SBATCH -vk", True),
        ("#SBATCH --no-k", True),
        ("#SBATCH --comment=it's --no-kill", True),
        ("#SBATCH --no-kill=off", False),
        ("#SBATCH -k\n#SBATCH -koff", False),
        ("#SBATCH -Jk --comment='a -k b' # --no-kill", False),
        ("##SBATCH --no-kill\n  #SBATCH --no-kill", False),
        ("set -e\n#SBATCH --no-kill", False),
        ("srun --no-kill train", False),
    ],
)
def test_directives(lines, expected):
    assert asks_for_no_kill(f"#!/bin/bash\n{lines}\n", {}) == expected


@pytest.mark.parametrize(("value", "expected"), [("set", True), ("", True), ("OFF", False), ("no", False)])
def test_the_variable_wins_over_the_script(value, expected):
    for script in ("#!/bin/sh\n", "#!/bin/sh\n#SBATCH -k\n"):
        assert asks_for_no_kill(script, {"SBATCH_NO_KILL": value}) == expected


def test_the_command_line_wins_over_both():
    assert asks_for_no_kill("#!/bin/sh\n", {"SBATCH_NO_KILL": "off"}, "sbatch -N5 --no-kill job.sh")
    assert not asks_for_no_kill("#!/bin/sh\n#SBATCH -k\n", {"SBATCH_NO_KILL": "set"}, "sbatch -koff job.sh")
    assert not asks_for_no_kill("#!/bin/sh\n", {}, "sbatch job.sh -keep")
