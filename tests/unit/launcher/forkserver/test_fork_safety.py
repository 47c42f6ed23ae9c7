"""A fork server that has touched CUDA forks no worker."""

from types import SimpleNamespace

import pytest

from torchpass_launcher.forkserver import fork_safety


@pytest.mark.parametrize(("opened", "is_cold"), [("/dev/null", False), ("/dev/nvidia-uvm", True)])
def test_workers_start_cold_once_an_import_has_opened_the_driver(mocker, opened, is_cold):
    mocker.patch.object(fork_safety.ForkSafety, "_unforkable_command", return_value=None)
    mocker.patch.object(fork_safety.ForkSafety, "_inspect").return_value.hazard_before_torch = None
    mocker.patch.object(fork_safety.threading, "active_count", return_value=1)
    mocker.patch.object(fork_safety.os, "readlink", return_value=opened)
    preload = SimpleNamespace(env={}, has_extras=False)
    server = fork_safety.ForkSafety(SimpleNamespace(env={}, first_directory=None), preload, lambda _: None)

    server.warm_up()

    assert ("initialised CUDA" in (server.reason_for_cold({}) or "")) == is_cold
