"""Which readings of the clock and the pid count as a part of a seed."""

import sys

import pytest

from torchpass_hpc.setup.seed_sources import makes_seed


@pytest.mark.parametrize(
    ("body", "is_for_seed"),
    [
        ("Random(int(getpid() * 1e9))", True),
        ("seed = None\n if seed is None: seed = getpid() % 7\n Random(seed)", True),
        ("self.seed = getpid()\n Random(self.seed)", True),
        ("start = getpid()\n Random(start)", False),
        ("seed = getpid()\n Random(1)", False),
        ("Random(getpid() // 86400)", False),
        ("Random([0, 1][getpid()])", False),
        ("self.seed_pid = getpid()\n Random(self.seed_pid)\ndef g(self): return self.seed_pid != 1", False),
        ("seed_time = getpid()\n Random(seed_time)\n return 5 - seed_time", False),
    ],
)
def test_only_a_reading_that_is_needed_for_nothing_else_makes_a_seed(tmp_path, body, is_for_seed):
    (path := tmp_path / "script.py").write_text(f"def f(self):\n {body}\n")
    found = []
    scope = {"Random": id, "getpid": lambda: found.append(makes_seed(sys._getframe(1))) or 1}
    exec(compile(path.read_text(), path, "exec"), scope)
    scope["f"](scope["f"])

    assert found == [is_for_seed]
