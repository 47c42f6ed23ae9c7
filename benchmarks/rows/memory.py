"""The shared memory that a node's processes hold, as the kernel counts it, against the size of its state."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from benchmarks import systems
from benchmarks.bench import Bench
from benchmarks.rows.transfer import SIZES, start
from benchmarks.run import Run
from support.slurm_cluster import Process
from torchpass_hpc.wire.archive_header import HEADER, MAGIC

ROWS = ["memory"]

_RANKS_ON_A_NODE = (1, 2, 4)
_BUFFERS = 2


def measure(bench: Bench, rows: list[str]) -> Iterator[tuple[str, dict]]:
    result: dict = {}
    for name, layout, size in (
        ("small", "ddp", "small"),
        ("large", "ddp", "large"),
        ("fsdp2", "fsdp2", "small"),
    ):
        run = start(bench, systems.torchpass(), layout=layout, **SIZES[size])
        own, of_peer = (_waiting(run, rank)["state_bytes"] for rank in (0, 1))
        snapshots, records = _shared_memory(bench.cluster.processes(_waiting(run, 0)["node"]))
        # A replica stays off the network, so under DDP a node holds none of its peer's tensors.
        allowed = _BUFFERS * (own + (of_peer if layout == "fsdp2" else 0))
        result[name] = {"state": own, "allowed": allowed, "snapshots": snapshots, "records": records}
        run.close()
    result["copied"] = {}
    for ranks in _RANKS_ON_A_NODE:
        run = start(bench, systems.torchpass(per_node=ranks), 2 * ranks)
        note = _waiting(run, 0)
        snapshots, _ = _shared_memory([bench.cluster.process(note["node"], note["pid"])])
        result["copied"][ranks] = snapshots // _BUFFERS
        run.close()
    yield "memory", result


def _waiting(run: Run, rank: int) -> dict:
    return [note for note in run.notes("waiting") if note["rank"] == rank][-1]


def _shared_memory(processes: Iterable[Process]) -> tuple[int, int]:
    """The bytes of snapshots, and of set-up records."""
    blocks = {}
    for process in processes:
        for path in Path(f"/proc/{process.outer_pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if os.readlink(path).startswith("/memfd:"):
                    blocks[path.stat().st_ino] = (512 * path.stat().st_blocks, _is_record(path))
    records = sum(size for size, is_record in blocks.values() if is_record)
    return sum(size for size, _ in blocks.values()) - records, records


def _is_record(path: Path) -> bool:
    with open(path, "rb") as block:
        magic, _, offset, size, *_ = HEADER.unpack(block.read(HEADER.size).ljust(HEADER.size))
        return magic == MAGIC and "record" in msgspec.msgpack.decode(os.pread(block.fileno(), size, offset))
