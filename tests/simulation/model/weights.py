"""One rank's replicated tensors, and what it knows of them. See torchpass_hpc/snapshot/small.py."""


class Weights:
    def __init__(self, shape, rank):
        self.bits = None
        self.is_on = None
        self.shard = rank // shape.nproc if shape.shards else 0
        self._rank = rank
        self._written_in = shape.write[1] if shape.write[:1] == (rank,) else None
        """The step in which the script changes them on this rank alone, before its collective."""
        self._small_at = None

    def go_to(self, step, origin):
        is_apart = self._written_in is not None and step > self._written_in
        self.bits, self._small_at = (step, origin, self._rank if is_apart else None), None

    def note_full(self):
        self._small_at = None

    def name(self, step):
        """For a small snapshot, if one is to be taken."""
        self._small_at = step if self.is_on else None
        return None if self._small_at is None else f"weights{self.shard}#{self.bits}"

    def begin_step(self, step):
        if step == self._written_in:
            self.bits, self._small_at = ("written", self._rank), None

    def begin_optimizer(self):
        self.bits, self._small_at = "torn", None

    def park(self):
        intact, self._small_at = self._small_at, None
        return None if intact is None else (0, intact)
