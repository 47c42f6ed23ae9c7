"""How many cards a node's Gres stands for."""

import pytest

from torchpass_launcher.scheduler.local_node import fewest_gpus


@pytest.mark.parametrize(
    ("gres", "cards"),
    [
        ("(null)", 0),
        ("gpu:8", 8),
        ("gpu:h100:8(S:0,2),shard:h100:64(S:0,2),gpumem:no_consume:80G", 8),
        ("gpu:2080:2,gpu:a100:1(S:0-1)", 3),
        ("gpu:a100:3(S:0),gpu:nvidia_a100_1g.5gb:4(S:1),gpu:3g.20gb:1(S:1)", 4),
    ],
)
def test_shards_and_mig_instances_are_no_cards(gres, cards):
    assert fewest_gpus(gres) == cards
