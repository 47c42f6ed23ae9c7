"""The list of devices to leave out, as admins write it."""

import pytest

from torchpass_launcher.config import loader
from torchpass_launcher.errors import UsageError


def ignored(directory, text):
    (directory / "site.yaml").write_text(f"health:\n  ignore_devices: {text}\n")
    return loader.load_alone(str(directory / "site.yaml")).settings.health.ignore_devices


@pytest.mark.parametrize(
    "text", ['[mlx5_1, "mlx5_2:1"]', "mlx5_1,mlx5_2:1", "\n    - mlx5_1\n    - mlx5_2:1"]
)
def test_devices_are_a_list_or_one_line(tmp_path, text):
    assert ignored(tmp_path, text) == ("mlx5_1", "mlx5_2:1")


def test_a_port_that_yaml_reads_as_a_key_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"site.yaml:2: health.ignore_devices: expected one value"):
        ignored(tmp_path, "[mlx5_2: 1]")
