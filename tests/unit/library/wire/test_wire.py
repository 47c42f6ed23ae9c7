"""Frames between nodes and packets within one: whatever arrives is a message or a closed connection."""

import os
import socket
from contextlib import suppress

import msgspec
import psutil
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from torchpass_hpc.wire import framing, packets
from torchpass_hpc.wire import messages as m
from torchpass_hpc.wire.framing import WireError
from torchpass_hpc.wire.packets import ChannelClosed, PacketChannel

DECODER = msgspec.msgpack.Decoder(m.FromWorker)
untimed = settings(deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])

numbers = st.integers(0, 2**63 - 1)
messages = st.one_of(
    st.builds(m.Notice, st.text()),
    st.builds(m.Refused, numbers, st.text(), st.booleans()),
    st.builds(m.Stopped, numbers, st.builds(m.SnapshotId, st.tuples(numbers, numbers), numbers, numbers)),
)
DEEPLY_NESTED = b"\x82\xa4type\xa6Notice\xa5other" + b"\x91" * 100_000


@st.composite
def damaged_bodies(draw):
    body = bytearray(msgspec.msgpack.encode(draw(messages)))
    start = draw(st.integers(0, len(body) - 1))
    body[start : start + draw(st.integers(0, 3))] = draw(st.binary(max_size=3))
    return bytes(body)


bodies = st.binary(min_size=1) | damaged_bodies()


def packet_pair():
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


@untimed
@given(messages)
def test_a_frame_carries_its_message(message):
    data = framing.frame(message)
    header, body = data[: framing.LENGTH.size], data[framing.LENGTH.size :]

    assert framing.body_size(header) == len(body)
    assert framing.decode(DECODER, body) == message


@untimed
@given(bodies)
@example(DEEPLY_NESTED)
def test_any_body_is_a_known_message_or_a_wire_error(body):
    with suppress(WireError):
        assert isinstance(framing.decode(DECODER, body), m.FromWorker)


def test_the_size_limit_holds_on_both_sides():
    assert framing.body_size(framing.LENGTH.pack(framing.MAX_FRAME)) == framing.MAX_FRAME
    with pytest.raises(WireError, match="the limit is"):
        framing.body_size(framing.LENGTH.pack(framing.MAX_FRAME + 1))
    with pytest.raises(WireError, match="the limit is"):
        framing.frame(m.Notice("x" * framing.MAX_FRAME))


@pytest.mark.parametrize("changed", range(4))
def test_a_proof_depends_on_the_secret_the_role_and_both_nonces(changed):
    parts = [b"secret", b"client", b"s" * framing.NONCE_BYTES, b"c" * framing.NONCE_BYTES]
    expected = framing.proof(*parts)
    framing.check_proof(framing.proof(*parts), expected)

    parts[changed] = parts[changed].upper()

    with pytest.raises(WireError, match="secret"):
        framing.check_proof(framing.proof(*parts), expected)


def test_a_packet_carries_descriptors_that_no_child_inherits(tmp_path):
    ours, theirs = packet_pair()
    with ours, theirs, open(tmp_path / "file", "w") as file:
        PacketChannel(theirs, m.ToWorker).send(m.SnapshotReady(3), [file.fileno()])
        message, (descriptor,) = PacketChannel(ours, m.FromWorker).receive()

        assert message == m.SnapshotReady(3)
        assert os.path.sameopenfile(descriptor, file.fileno())
        assert not os.get_inheritable(descriptor)
        os.close(descriptor)


@untimed
@given(bodies)
def test_any_packet_is_a_known_message_or_closes_the_channel_and_leaks_no_descriptor(packet):
    ours, theirs = packet_pair()
    with ours, theirs:
        before = psutil.Process().num_fds()
        socket.send_fds(theirs, [packet], [theirs.fileno()])
        with suppress(ChannelClosed):
            message, (descriptor,) = PacketChannel(ours, m.FromWorker).receive()
            os.close(descriptor)
            assert isinstance(message, m.FromWorker)
        assert psutil.Process().num_fds() <= before


def test_a_deeply_nested_packet_closes_the_channel():
    ours, theirs = packet_pair()
    with ours, theirs:
        theirs.send(DEEPLY_NESTED)
        with pytest.raises(ChannelClosed):
            PacketChannel(ours, m.FromWorker).receive()


def test_an_oversized_packet_is_neither_sent_nor_accepted():
    large = m.Notice("x" * packets.MAX_PACKET)
    ours, theirs = packet_pair()
    with ours, theirs:
        with pytest.raises(ValueError, match="the limit is"):
            PacketChannel(theirs, m.ToWorker).send(large)
        theirs.send(msgspec.msgpack.encode(large))
        with pytest.raises(ChannelClosed, match="oversized"):
            PacketChannel(ours, m.FromWorker).receive()


def test_a_peer_that_has_gone_closes_the_channel_both_ways():
    ours, theirs = packet_pair()
    theirs.close()
    with ours:
        channel = PacketChannel(ours, m.FromWorker)
        with pytest.raises(ChannelClosed):
            channel.receive()
        with pytest.raises(ChannelClosed):
            channel.send(m.Cancel(1))
