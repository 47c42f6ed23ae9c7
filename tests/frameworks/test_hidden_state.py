"""State that libraries keep where no variable of the script's leads."""

import random

import numpy as np
import pytest
from torch.utils.data import DataLoader

from support import rewritten
from support.pictures import snapshot
from torchpass_hpc.data import PositionError
from torchpass_hpc.search.codecs.variables import Roots
from torchpass_hpc.search.script_state import ScriptState
from torchpass_hpc.values import rng
from unit.library.data.test_kit import PERSISTENT, QUIET, WORKERS, Noisy, Script, assert_exact, moved


def start():
    (program := ScriptState(Roots)).end_setup([])
    return program


def test_numbas_generators_go_back_even_within_a_pair_of_normal_numbers():
    import numba

    draw = numba.njit(lambda: np.random.randn() + random.random())
    draw()
    saved, expected = rng.capture(), [draw(), draw()]
    rng.restore(saved)
    assert [draw(), draw()] == expected


class Cached(Noisy):
    def __getitem__(self, index):
        import numba  # noqa: F401

        return float(vars(self).setdefault("cache", {}).setdefault(index, np.full(1 << 16, index))[0])


@QUIET
def test_numbas_unused_generators_do_not_count_against_a_loaders_cache():
    assert_exact(Script(lambda: DataLoader(Cached(16), 2, **PERSISTENT)), [(1, 3)])


def test_a_draw_from_opencv_is_refused_by_name_unless_its_step_has_seeded_it(monkeypatch):
    import cv2

    cv2.randu(noise := np.zeros(2), 0, 1)
    program = start()
    for seed in range(2):
        cv2.setRNGSeed(seed), cv2.randn(noise, 0, 1)
        rng.capture(), snapshot(program)
    cv2.randn(noise, 0, 1)
    assert not program.prepare() and "`cv2.randn` draws" in program.obstacle
    monkeypatch.setenv("TORCHPASS_LEAVE", "cv2")
    program.release(), snapshot(program)


class Speckled(Noisy):
    def __getitem__(self, index):
        import cv2

        return cv2.randu(np.zeros(1), 0, 1).item()


@QUIET
def test_loader_workers_that_draw_from_opencv_are_replayed_or_refused():
    assert_exact(Script(lambda: DataLoader(Speckled(16), 2, **WORKERS)), [(1, 5)])
    with pytest.raises(PositionError, match=r"cv2\.theRNG"):
        moved(Script(lambda: DataLoader(Speckled(16), 2, **PERSISTENT)), [(1, 5)])


OPTIONS = """
import datasets, pandas as pd, transformers.activations

def change():
    pd.set_option("display.precision", 2)
    transformers.activations.ACT2CLS["mine"] = int
    datasets.disable_caching()

def read():
    is_known = "mine" in transformers.activations.ACT2CLS
    return pd.get_option("display.precision"), is_known, datasets.is_caching_enabled()
"""


def test_options_that_the_script_sets_are_carried_and_rolled_back(tmp_path, monkeypatch):
    rewritten.forget_sources(monkeypatch)
    script = rewritten.load(tmp_path, monkeypatch, OPTIONS)
    program = start()
    before = snapshot(program)
    script.change()
    saved = snapshot(program)
    program.restore(before())
    assert script.read() == (6, False, True)
    (program := start()).restore(saved())
    assert script.read() == (2, True, False)
    program.restore(before())
