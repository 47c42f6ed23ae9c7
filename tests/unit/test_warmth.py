"""A fork server that has touched CUDA forks no worker."""

from types import SimpleNamespace

import pytest

from torchpass_launcher.forkserver import warmth


@pytest.mark.parametrize(("opened", "is_cold"), [("/dev/null", False), ("/dev/nvidia-uvm", True)])
def test_workers_start_cold_once_an_import_has_opened_the_driver(mocker, opened, is_cold):
    mocker.patch.object(warmth.Warmth, "_unforkable_command", return_value=None)
    mocker.patch.object(warmth.Warmth, "_inspect").return_value.hazard_before_torch = None
    mocker.patch.object(warmth.threading, "active_count", return_value=1)
    mocker.patch.object(warmth.os, "readlink", return_value=opened)
    preload = SimpleNamespace(env={}, has_extras=False)
    server = warmth.Warmth(SimpleNamespace(env={}, first_directory=None), preload, lambda _: None)

    server.warm_up()

    assert ("initialised CUDA" in (server.reason_for_cold({}) or "")) == is_cold
