"""Estimates a job's snapshots from its model, its layout and its link, by the coordinator's own rule."""

import math
from typing import Literal

from msgspec import Struct

from torchpass_launcher.coordinator.budget import interval_for

Layout = Literal["ddp", "hsdp", "fsdp2"]

BOOKKEEPING_SECONDS = 0.1
"""A guess at Python's work for one snapshot of a large model."""
_BUFFERS = 2
_STEPS_TO_AGREE = 1


class Model(Struct, frozen=True, kw_only=True):
    parameters: float
    bytes_per_parameter: float
    layout: Layout
    gpus_per_node: int
    step_seconds: float
    copy_bytes_per_second: float
    """From each GPU to its host, while all copy."""
    link_bytes_per_second: float


class SnapshotEstimate(Struct, frozen=True, kw_only=True):
    """Bytes are for each node."""

    model: Model
    state_bytes: float
    sent_bytes: float
    host_memory_bytes: float
    cost_seconds: float
    crossing_seconds: float
    interval_steps: int
    is_limited_by_link: bool
    mean_redone_seconds: float
    most_redone_seconds: float
    fetch_seconds: float
    """For a spare to get a lost node's state."""


def estimate(model: Model, nodes: int, overhead: float) -> SnapshotEstimate:
    """A node holds replicated state once, however many ranks it has, and sends none of it."""
    is_sharded = model.layout == "fsdp2"
    state = model.parameters * model.bytes_per_parameter / (nodes if is_sharded else 1)
    sent = state if is_sharded and nodes > 1 else 0.0
    cost = BOOKKEEPING_SECONDS + state / model.gpus_per_node / model.copy_bytes_per_second
    crossing = sent / model.link_bytes_per_second
    by_cost = interval_for(cost, model.step_seconds, overhead)
    by_link = math.ceil(crossing / model.step_seconds) + _STEPS_TO_AGREE
    interval = max(by_cost, by_link)
    return SnapshotEstimate(
        model=model,
        state_bytes=state,
        sent_bytes=sent,
        host_memory_bytes=_BUFFERS * (state + sent),
        cost_seconds=cost,
        crossing_seconds=crossing,
        interval_steps=interval,
        is_limited_by_link=by_link > by_cost,
        # A snapshot is of no use until its copy has crossed.
        mean_redone_seconds=interval * model.step_seconds / 2 + crossing,
        most_redone_seconds=interval * model.step_seconds + crossing,
        fetch_seconds=state / model.link_bytes_per_second,
    )
