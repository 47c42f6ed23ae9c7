"""Checks that ranks whose weights were equal before a live swap are still equal in the steps after it.

No rank needs to know which others are its replicas, or waits for one. Each writes its checksums to the new
generation's store, under a key made of those that it had before. The first to write sets the value, and the
others compare theirs with it.
"""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
import xxhash

from torchpass_hpc.snapshot.reader import SnapshotReader
from torchpass_hpc.snapshot.writer import SnapshotWriter
from torchpass_hpc.values import fingerprints, tensors
from torchpass_hpc.wire import messages as m
from torchpass_hpc.worker.state import WorkerState

_SECTION = "replica history"
_STEPS_CHECKED = 8
_POLL_INTERVAL = 0.05
_MOST_GROUPS = 256


class ReplicaCheck:
    """Called on the script's thread, at safe boundaries."""

    def __init__(self, rank: int, state: WorkerState, is_aborted: Callable[[], bool], timeout: float) -> None:
        self.store_address: m.Address | None = None
        """Of the generation that is being prepared."""
        self._rank = rank
        self._state = state
        self._is_aborted = is_aborted
        self._timeout = timeout
        self._history = ""
        """Of the weights after steps 1 to 5, 8 and 9, 16 and 17, ... Ranks that take steps of their own, and
        average them now and then, differ in it."""
        self._finished = 0
        self._checks_left = 0
        self._key = ""
        self._address: m.Address | None = None
        self._store: dist.Store | None = None

    def save(self, writer: SnapshotWriter) -> None:
        writer.add(_SECTION, self._history)

    def restore(self, snapshot: SnapshotReader, finished: int) -> None:
        self._history = snapshot.get(_SECTION, "")
        self._finished, self._checks_left = finished, 0

    def begin(self) -> None:
        """Survivors and replacements are about to train on together."""
        self._address, self._store = self.store_address, None
        restored, self._state.restored_sums = self._state.restored_sums, {}
        sums = self._checksums(restored) if self._history else {}
        self._key, self._checks_left = _joined(self._history, *sums.values()), _STEPS_CHECKED if sums else 0

    def difference(self, finished: int) -> str:
        """Names what is no longer as on a rank that was this one's equal. Empty if all is well."""
        if finished == self._finished:
            return ""
        self._finished, self._state.restored_sums = finished, {}
        is_sampled = 1 in (finished.bit_count(), (finished - 1).bit_count())
        sums = self._checksums() if is_sampled or self._checks_left else {}
        if is_sampled:
            self._history = _joined(self._history, *sums.values())
        if not (self._checks_left and sums):
            return ""
        self._checks_left -= 1
        if self._state.may_drift():
            self._checks_left = 0
            return ""
        first = self._exchange(
            f"replicas/{self._key}/{finished}", " ".join([str(self._rank), *sums.values()])
        )
        if first is None or not self._checks_left:
            self._checks_left, self._store = 0, None
        other, *theirs = (first or "-").split()
        for (name, own), their in zip(sums.items(), theirs, strict=False):
            if own != their:
                return (
                    f"{name} was equal on ranks {other} and {self._rank} before a live swap, and is no longer"
                )
        return ""

    def _checksums(self, known: Mapping[tuple[int, int], int] = {}) -> dict[str, str]:
        """A large model's weights are taken a few at a time, under the name of the first."""
        weights = [
            (name, each) for name, each in self._state.trained_weights().items() if tensors.has_memory(each)
        ]
        size, sums = len(weights) // _MOST_GROUPS + 1, {}
        for start in range(0, len(weights), size):
            group = weights[start : start + size]
            name = f"`{group[0][0]}`" + (" (or a weight that follows it)" if size > 1 else "")
            sums[name] = _joined(*(_sum_of(tensors.dense(each), known) for _, each in group))
        return sums

    def _exchange(self, key: str, value: str) -> str | None:
        """The first value for that key. None if the store does not answer, as when its node is lost."""
        answers: list[bytes] = []

        def ask(address: m.Address, store: dist.Store | None) -> None:
            with suppress(RuntimeError):
                timeout = timedelta(seconds=self._timeout)
                store = store or dist.TCPStore(address.host, address.port, is_master=False, timeout=timeout)
                answers.append(store.compare_set(key, "", value))
                self._store = store if address is self._address else self._store

        thread = threading.Thread(target=ask, args=(self._address, self._store), daemon=True)
        thread.start()
        deadline = time.monotonic() + self._timeout
        while thread.is_alive() and not self._is_aborted() and time.monotonic() < deadline:
            thread.join(_POLL_INTERVAL)
        return answers[0].decode() if answers else None


def _sum_of(dense: torch.Tensor, known: Mapping[tuple[int, int], int]) -> str:
    if not dense.is_cpu:
        return tensors.to_bytes(fingerprints.sample([dense]).cpu()).hex()
    found = known.get((dense.data_ptr(), dense.nbytes))
    return f"{xxhash.xxh3_64_intdigest(tensors.memory(dense)) if found is None else found:x}"


def _joined(*texts: str) -> str:
    return xxhash.xxh3_64_hexdigest(" ".join(texts).encode())
