"""The job's one poller, with its pauses recorded and not waited for."""

import asyncio
import threading

import pytest

from torchpass_launcher.agent.leader.scheduler_link import SchedulerLink
from torchpass_launcher.assignment import Assignment
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.protocol.scheduler import Scheduler, SchedulerError
from torchpass_launcher.scheduler import relay

ASSIGNMENT = Assignment(
    job_id="1",
    run_id="none",
    state_dir="",
    run_key="",
    settings=Settings(),
    scheduler="slurm",
    slots=1,
    nodes=("n1",),
    watched=("n1",),
)


@pytest.fixture
def scheduler(mocker):
    scheduler = mocker.Mock(wraps=Scheduler())
    mocker.patch("torchpass_launcher.agent.leader.scheduler_link.choose_scheduler", return_value=scheduler)
    return scheduler


def test_pauses_are_jittered_and_grow_while_slurm_does_not_answer(scheduler, mocker):
    scheduler.poll.side_effect = [{}, *[SchedulerError("down")] * 5, {}, {}]
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)
        if len(pauses) == 8:
            raise EOFError

    async def poll():
        link = SchedulerLink(ASSIGNMENT, lambda _: None)
        mocker.patch("asyncio.sleep", sleep)
        with pytest.raises(EOFError):
            await link._keep_polling()
        link.close()

    asyncio.run(poll())
    shares = [pause / full for pause, full in zip(pauses, [10, 20, 40, 80, 80, 80, 10, 10], strict=True)]
    assert all(0.9 <= share <= 1 for share in shares)
    assert len(set(shares)) == len(shares)


def test_polls_do_not_pile_up_at_a_slow_controller_or_wait_for_a_comment(scheduler):
    may_poll, may_comment = threading.Event(), threading.Event()
    scheduler.poll.side_effect = lambda _: may_poll.wait() and {}
    scheduler.show_idle_nodes.side_effect = lambda *_: may_comment.wait()

    async def ask():
        events = asyncio.Queue()
        link = SchedulerLink(ASSIGNMENT, events.put_nowait)
        link.send(relay.CommentCall((), ()))
        for _ in range(3):
            link.poll()
        link.ask(e.QueryJob())
        may_poll.set()
        answers = [type(await events.get()) for _ in range(2)]
        may_comment.set()
        link.close()
        return answers

    assert asyncio.run(ask()) == [e.Polled, e.JobQueried]


def test_a_release_comes_after_the_comment_that_it_would_freeze(scheduler):
    scheduler.release.return_value = {}

    async def release():
        events = asyncio.Queue()
        link = SchedulerLink(ASSIGNMENT, events.put_nowait)
        link.open(lambda: relay.CommentCall((), ()))
        link.ask(e.Release(("n2",), False))
        while not isinstance(await events.get(), e.Released):
            pass
        link.close()

    asyncio.run(release())
    calls = [name for name, *_ in scheduler.method_calls if name in ("show_idle_nodes", "release")]
    assert calls == ["show_idle_nodes", "release"]
