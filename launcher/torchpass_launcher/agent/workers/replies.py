"""Turns the replies of a node's ranks into one."""

from torchpass_hpc.wire import messages as m


class ReplyAggregator:
    """The coordinator hears once from each node, so its load does not grow with the ranks on one."""

    def __init__(self) -> None:
        self._attempt = 0
        self._replies: dict[object, dict[int, m.WorkerReply | m.LoopEnded]] = {}

    def add(
        self, rank: int, reply: m.WorkerReply | m.LoopEnded, expected: int
    ) -> m.WorkerReply | m.LoopEnded | None:
        """The node's reply, if this one completes it."""
        if isinstance(reply, m.Reply):
            if reply.attempt < self._attempt:
                return None
            if reply.attempt > self._attempt:
                self._attempt = reply.attempt
                self._replies = {
                    topic: each for topic, each in self._replies.items() if isinstance(topic, m.LoopEnded)
                }
        if isinstance(reply, m.Refused):
            return reply
        topic = _topic(reply)
        replies = self._replies.setdefault(topic, {})
        replies[rank] = reply
        if isinstance(reply, m.Passed):
            return reply if len(replies) == 1 else None
        if len(replies) < expected:
            return None
        del self._replies[topic]
        return max(replies.values(), key=lambda each: getattr(each, "boundary", ()))


def _topic(reply: m.WorkerReply | m.LoopEnded) -> object:
    """Replies that can stand for each other have the same."""
    if isinstance(reply, m.Stopped):
        return reply.mark.boundary
    return reply if isinstance(reply, (m.Passed, m.LoopEnded)) else type(reply)
