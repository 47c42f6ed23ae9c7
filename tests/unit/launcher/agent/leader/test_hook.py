"""The site's command gets every event, whatever becomes of it or of the coordinator."""

import json

import pytest

from support.records import Written
from support.waiting import wait_until
from torchpass_launcher.agent.leader.hook import Hook
from torchpass_launcher.config.settings import MonitoringSettings
from torchpass_launcher.statedir.run_dir import RunDir

NOTE = 'cat >> "$TORCHPASS_STATE_DIR/got"'


class Site:
    def __init__(self, directory):
        self.job = Written(directory)
        self.warnings = []
        self._run = RunDir(directory, "key")
        self._run.create()

    def hook(self, line, timeout=30.0):
        command = ("sh", "-c", line) if isinstance(line, str) else line
        hook = Hook(MonitoringSettings(command, timeout), self._run, "811", self.warnings.append)
        hook.skip_earlier_runs()
        hook.start()
        return hook

    def tell(self, hook, *names, **fields):
        for name in names:
            self.job.event(0, name, **fields)
        hook.wake()

    def got(self, key="event"):
        path = self.job.path / "got"
        return [json.loads(line)[key] for line in path.read_text().splitlines()] if path.exists() else []


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Site(tmp_path)


def test_events_come_in_order_and_as_text_and_none_from_an_earlier_run(site, tmp_path):
    site.job.event(0, "of_an_earlier_run")
    hook = site.hook(f'printf "%s\\n" "$TORCHPASS_JOB $TORCHPASS_EVENT $TORCHPASS_NODE" >> named; {NOTE}')
    text = "$(touch run) `touch run`\0\n"
    site.tell(hook, "first", "second", reason=text, node=text)
    wait_until(lambda: len(site.got()) == 2, "both events")
    hook.finish()
    assert (site.got(), site.got("reason"), site.warnings) == (["first", "second"], [text] * 2, [])
    assert (tmp_path / "named").read_text().splitlines()[1] == "811 second $(touch run) `touch run`\\x00\\n"
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("command", "timeout", "warning"),
    [
        (f"{NOTE}; echo no route >&2; exit 3", 60.0, 'exits with status 3 ("no route")'),
        (f"{NOTE}; sleep 600", 1.0, "has not ended within"),
    ],
)
def test_one_that_fails_or_hangs_is_told_of_once_and_called_again(site, command, timeout, warning):
    hook = site.hook(command, timeout=timeout)
    site.tell(hook, "first", "second")
    wait_until(lambda: len(site.got()) == 2, "both events")
    hook.finish()
    assert len(site.warnings) == 1 and warning in site.warnings[0]


def test_a_record_that_was_deleted_is_delivered_from_its_new_start(site):
    hook = site.hook(NOTE)
    site.tell(hook, "first", "second")
    wait_until(lambda: len(site.got()) == 2, "both events")
    (site.job.path / "events.jsonl").unlink()
    site.tell(hook, "third")
    hook.finish()
    assert site.got() == ["first", "second", "third"]


def test_a_missing_program_is_named(site):
    hook = site.hook(("/missing/alert",))
    site.tell(hook, "first")
    hook.finish()
    assert "/missing/alert" in site.warnings[0]


def test_at_the_end_the_last_events_overtake_calls_that_are_stuck(site):
    hook = site.hook(
        f'{NOTE}; [ "$TORCHPASS_EVENT" = job_ended ] && touch over; until [ -e over ]; do sleep 0.2; done'
    )
    site.tell(hook, "first", "second", "third", "job_ended")
    hook.finish()
    assert (sorted(site.got()), site.warnings) == (["first", "job_ended", "second", "third"], [])


def test_a_successor_goes_on_with_the_event_in_hand(site, tmp_path):
    first = site.hook(f'{NOTE}; until [ "$TORCHPASS_EVENT" = done -o -e over ]; do sleep 0.05; done')
    site.tell(first, "done", "in_hand", "waiting")
    wait_until(lambda: len(site.got()) == 2, "the second call")
    first.stop()
    successor = site.hook(NOTE)
    wait_until(lambda: len(site.got()) == 4, "the successor's calls")
    (tmp_path / "over").touch()
    for hook in (first, successor):
        hook.finish()
    assert site.got() == ["done", "in_hand", "in_hand", "waiting"]


def test_the_jobs_signals_do_not_end_it(site):
    hook = site.hook(f"kill -TERM $$; kill -USR1 $$; {NOTE}")
    site.tell(hook, "job_ended")
    hook.finish()
    assert site.got() == ["job_ended"]
