"""Which interface state crosses, and which addresses a node offers."""

import pytest

from torchpass_launcher.network import addresses

AVAILABLE = {
    "lo": ["127.0.0.1", "::1"],
    "eth0": ["10.0.0.1"],
    "eth10": ["10.0.10.1"],
    "eth1": ["10.0.1.1"],
    "ib0": [],
    "ib1": ["10.1.0.1", "fd01::1"],
    "hsn0": ["fd02::1"],
}


@pytest.mark.parametrize(
    ("configured", "env", "chosen"),
    [
        ("eth1", {"NCCL_SOCKET_IFNAME": "hsn"}, "10.0.1.1"),
        ("absent", {"NCCL_SOCKET_IFNAME": "hsn"}, "fd02::1"),
        (None, {"NCCL_SOCKET_IFNAME": "hsn", "GLOO_SOCKET_IFNAME": "eth0"}, "fd02::1"),
        (None, {"NCCL_SOCKET_IFNAME": "eth1"}, "10.0.10.1"),
        (None, {"NCCL_SOCKET_IFNAME": "=eth1"}, "10.0.1.1"),
        (None, {"NCCL_SOCKET_IFNAME": "^eth,ib"}, "fd02::1"),
        (None, {"NCCL_SOCKET_IFNAME": "^=eth0,eth10"}, "10.0.1.1"),
        (None, {"GLOO_SOCKET_IFNAME": "eth1"}, "10.0.1.1"),
        (None, {"GLOO_SOCKET_IFNAME": "lo"}, "10.1.0.1"),
        (None, {}, "10.1.0.1"),
    ],
)
def test_transfers_follow_the_configured_interface_then_the_collectives_then_infiniband(
    configured, env, chosen
):
    assert addresses.fast_host(configured, env, AVAILABLE) == chosen


def test_with_no_hint_and_no_infiniband_no_interface_is_preferred():
    assert addresses.fast_host(None, {}, {"lo": ["127.0.0.1"], "eth0": ["10.0.0.1"]}) is None


@pytest.fixture
def node(mocker):
    names = {"node": ["127.0.1.1"], "node-ib": ["10.1.0.1"], "other": ["10.0.0.2"]}
    mocker.patch("socket.gethostname", return_value="node")
    mocker.patch.object(addresses, "resolve", lambda name: names.get(name, []))
    return mocker.patch.object(addresses, "interfaces", return_value=AVAILABLE)


def test_a_node_offers_loopback_only_if_it_has_nothing_else(node):
    assert addresses.own_hosts("node-ib") == [
        "10.1.0.1",
        "10.0.0.1",
        "10.0.10.1",
        "10.0.1.1",
        "fd01::1",
        "fd02::1",
    ]
    node.return_value = {"lo": AVAILABLE["lo"]}
    assert addresses.own_hosts() == ["127.0.0.1"]


@pytest.mark.parametrize(
    ("name", "address"), [("node-ib", "10.1.0.1"), ("node", "127.0.1.1"), ("other", None), ("unknown", None)]
)
def test_an_endpoint_is_recognised_by_address_and_not_by_name(node, name, address):
    assert addresses.own_address_named(name) == address
