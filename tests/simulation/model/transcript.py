"""What the coordinators did, and what was done to them, as lines of text."""

from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.protocol import messages as p


class Transcript:
    def __init__(self, world):
        self._world = world
        self._entries = []

    def add(self, node, entry):
        self._entries.append((self._world.now, node, entry))

    def take_lines(self):
        """One order to several nodes makes one line."""
        rows, self._entries, entries = [], [], self._entries
        for time, node, entry in entries:
            head, to = f"{time:6.2f} {node:2} ", [entry.node] if isinstance(entry, e.Send) else []
            if text := _describe(entry):
                if to and rows and rows[-1][0] == head + text:
                    rows[-1][1].extend(to)
                else:
                    rows.append((head + text, to))
        return [text + (f" -> {' '.join(to)}" if to else "") for text, to in rows]


def _describe(entry):
    match entry:
        case str():
            return f"!! {entry}"
        case p.Claim():
            return f"holds term {entry.term} with {' '.join(entry.members)}"
        case e.Send(_, message):
            number = f"#{message.attempt}" if isinstance(message, m.Order) else ""
            return f"{type(message).__name__}{number} {_details(message)}".rstrip()
        case e.Log():
            return f"[{entry.event}] {entry.reason}"
        case e.Answer(_, outcome):
            return f"answers the request with status {outcome.status}"
        case e.Resign(order):
            return f"resigns in favour of {order.claim.node}"
        case e.Release(nodes):
            return f"asks Slurm to release {' '.join(nodes)}"
        case e.Finish(outcome):
            return f"ends the job with status {outcome.status}"
        case e.StepDown():
            return "stands down"
        case e.Requeue():
            return "asks Slurm to requeue the job"
    return ""


def _details(order):
    match order:
        case p.Start():
            return f"{'trial' if order.is_trial else order.origin} ranks {','.join(map(str, order.ranks))}"
        case p.Fetch():
            return ", ".join(
                f"{'weights of ' * bool(each.want.slice_key)}"
                f"{f'step {each.mark.step}' if each.mark else 'record'} of rank {each.want.rank} "
                f"from {each.addresses[0].host}"
                for each in order.sources
            ) + (", by the fabric" if order.store else "")
        case p.CollectSlices():
            return f"step {order.boundary[1]} from ranks {','.join(map(str, order.donors)) or 'none'}"
        case p.SettleDonation():
            return "keep" if order.is_accepted else "drop"
        case p.SetBackupPeer():
            return f"by {order.addresses[0].host if order.addresses else 'nobody'}"
        case m.Commit(is_member=False):
            return "without ranks"
        case m.Commit(boundary=(0, step), keep=(0, earlier)):
            return f"step {step}, keeping step {earlier}"
        case m.Commit(boundary=(0, step)) | m.Restore(boundary=(0, step)) | m.StopAt(boundary=(0, step)):
            return f"step {step}"
        case m.Pin():
            return f"step {order.boundary[1]}" if order.boundary else "nothing"
        case m.Connect(groups="late"):
            return "late"
        case p.StopWorkers():
            return "condemn" if order.quarantine else "vacate" if order.vacate else ""
    return ""
