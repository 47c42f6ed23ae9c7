"""Only those who know a job's secret are let in, and the job does not give it away."""

import asyncio
import base64
import json
import socket
import stat
from contextlib import closing, suppress

import psutil
import pytest

from torchpass_hpc.wire import framing
from torchpass_hpc.wire.messages import Address
from torchpass_launcher.network.connection import dial
from torchpass_launcher.network.transfer import fetch
from torchpass_launcher.protocol.messages import BlobKey, Migrate


def own_ports(job):
    """The launcher's and the agents'. torch's store is as open as under torchrun."""
    launcher = psutil.Process(job.process.pid)
    sockets = [each for process in (launcher, *launcher.children()) for each in process.net_connections()]
    return [Address(*each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN]


def reply_to(address, data):
    """All that comes back until the job hangs up."""
    reply = b""
    with socket.create_connection((address.host, address.port)) as sock, suppress(ConnectionResetError):
        sock.sendall(data)
        while chunk := sock.recv(4096):
            reply += chunk
    return reply


async def assert_dropped_after(address, secret, data):
    with closing(await dial([address], secret)) as connection:
        connection.write_signed(data)
        with pytest.raises(framing.WireError):
            await connection.read(1)


def spellings(secret):
    return [secret, secret.hex().encode(), base64.b64encode(secret), repr(secret)[2:-1].encode()]


def what_processes_show(job):
    """Every command line, and the environment of everything below the agents."""
    launcher = psutil.Process(job.process.pid)
    agents = launcher.children()
    shown = []
    for process in (launcher, *job.descendants()):
        for name in ("cmdline",) if process in agents else ("cmdline", "environ"):
            # The leaver's worker may be on its way out.
            with (
                suppress(FileNotFoundError, ProcessLookupError),
                open(f"/proc/{process.pid}/{name}", "rb") as file,
            ):
                shown.append(file.read())
    assert any(b"RANK=0" in content for content in shown)
    return shown


def test_training_does_not_notice_strangers_and_the_secret_stays_in_its_file(train, reference):
    job = train("range", holds=[5], script="own_loop.py", nodes=2)
    job.wait_until_held()
    (secret_file,) = job.state_dir.glob("runs/*/secret")
    secret, ports = secret_file.read_bytes(), own_ports(job)
    assert [address.host for address in ports] == ["127.0.0.1"] * 4
    silent = [socket.create_connection((address.host, address.port)) for address in ports]

    for address in ports:
        for data in (b"GET / HTTP/1.1\r\n" * 9, framing.frame(Migrate("n1", None)) * 9):
            assert len(reply_to(address, data)) <= len(framing.GREETING) + framing.NONCE_BYTES
        with pytest.raises(framing.WireError):
            asyncio.run(fetch([address], b"another job's secret", BlobKey(0, None)))
        for data in (framing.LENGTH.pack(framing.MAX_FRAME + 1), framing.LENGTH.pack(3) + b"\xc1\xc1\xc1"):
            asyncio.run(assert_dropped_after(address, secret, data))
    assert job.torchpass("migrate", "n2").returncode == 0
    shown = what_processes_show(job)
    job.let_go()

    assert job.wait() == 0
    for sock in silent:
        sock.close()
    job.results.assert_identical_to(reference("range", "own_loop.py", 2))
    assert job.results.takeovers() == {0: [], 1: [6]}
    assert "Traceback" not in job.stderr
    assert not job.events("node_lost")

    assert stat.S_IMODE(secret_file.stat().st_mode) == 0o600
    assert stat.S_IMODE(secret_file.parent.stat().st_mode) == 0o700
    files = [path for path in job.directory.rglob("*") if path.is_file() and path != secret_file]
    assert {"launcher.err", "n1.log", "events.jsonl"} <= {path.name for path in files}
    for content in (*shown, *(path.read_bytes() for path in files)):
        assert not any(spelling in content for spelling in spellings(secret))

    events = [json.loads(line) for line in (job.state_dir / "events.jsonl").read_text().splitlines()]
    assert (events[0]["event"], events[-1]["event"]) == ("job_started", "job_ended")
    for event in events:
        assert (event["version"], type(event["time"])) == (1, float)
        assert event["event"].isidentifier()
        assert " " in event["reason"]
