import ctypes

import pytest

from torchpass_hpc.values import rng

LIBC = ctypes.CDLL(None)


@pytest.mark.parametrize("draw", [LIBC.rand, LIBC.random, LIBC.lrand48])
def test_the_c_librarys_generators_go_back_and_are_not_disturbed_by_being_read(draw):
    LIBC.srand(1), LIBC.srand48(1)
    expected = [draw() for _ in range(80)]
    LIBC.srand(1), LIBC.srand48(1)
    saved = [(rng.capture(), draw()) for _ in expected]
    assert [value for _, value in saved] == expected

    for cut in (45, 0, 7):
        frozen = {name: rng.freeze_state(name, state) for name, state in saved[cut][0].items()}
        rng.restore({name: rng.thaw_state(each) for name, each in frozen.items()})
        assert [draw() for _ in expected[cut:]] == expected[cut:]
