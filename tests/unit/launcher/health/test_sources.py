"""Thresholds on a clock of the tests' own, ports in a made-up sysfs, real check commands, and the policy."""

import os
import re
import resource
import shutil

import pytest

from support.fake_ports import write_port
from support.formed_job import job_with
from support.paths import ROOT
from support.waiting import has_ended, wait_until
from torchpass_launcher.agent.health_link import SnapshotHistory
from torchpass_launcher.config import loader
from torchpass_launcher.config.health_policy import RULES, Policy, Rule
from torchpass_launcher.config.settings import HealthCheck, HealthSettings, Settings
from torchpass_launcher.config.units import format_duration
from torchpass_launcher.coordinator import health
from torchpass_launcher.errors import UsageError
from torchpass_launcher.health import readings as r
from torchpass_launcher.health.checks import Check
from torchpass_launcher.health.expected import has_nvidia_cards
from torchpass_launcher.health.findings import Judge, Sign
from torchpass_launcher.health.gpus import GpuSigns
from torchpass_launcher.health.infiniband import Ports
from torchpass_launcher.protocol import messages as p

POLICY = Policy(HealthSettings())
TEN_MINUTES = range(0, 600, 5)


def first_found(look):
    """When each signal first became a finding, under the default policy."""
    judge, found = Judge(POLICY), {}
    for now in TEN_MINUTES:
        for finding in judge.weigh(look(now), now)[0]:
            found.setdefault(finding.signal, now)
    return found


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        ("corrected", lambda now: 10**9 * (now >= 100), {}),
        ("corrected", lambda now: now, {}),
        ("corrected", lambda now: 10 * max(0, now - 100), {"ecc_corrected": 135}),
        ("corrected", lambda now: 1000 * (now // 10), {"ecc_corrected": 40}),
        ("temperature", lambda now: 89 if 100 <= now < 200 else 60, {}),
        ("temperature", lambda now: min(70, 30 + now // 5), {}),
        ("temperature", lambda now: 65 + now // 20, {"temperature_trend": 320, "temperature": 560}),
        ("clock_reasons", lambda now: 0x08 * (now == 100), {}),
        ("clock_reasons", lambda now: 0x20, {"sw_slowdown": 120}),
        ("clock_reasons", lambda now: 0x40 * (now % 30 == 0), {"hw_slowdown": 150}),
    ],
)
def test_a_burst_or_a_trickle_is_noise_and_a_lasting_signal_is_not(field, value, expected):
    signs = GpuSigns(r.Gpu("0", "GPU-a"), POLICY, 5)

    def look(now):
        signs.take_reading(r.Reading("0", slowdown_temperature=90, **{field: value(now)}), now)
        return signs.current(now)

    assert first_found(look) == expected


def test_an_uncorrected_error_is_dated_by_its_event_or_else_by_the_reading_before():
    def date(*events):
        signs = GpuSigns(r.Gpu("0", "GPU-a"), POLICY, 5)
        signs.take_reading(r.Reading("0", uncorrected=0), 100)
        for event in events:
            signs.take_event(event, 104)
        signs.take_reading(r.Reading("0", uncorrected=1), 105)
        return next(sign.clean_at for sign in signs.current(105) if sign.signal == "ecc_uncorrected")

    assert (date(), date(r.Event("0", 13, 103.9)), date(r.Event("0", 94, 103.9))) == (100, 100, 103.9)


def test_only_snapshots_from_before_an_error_are_trusted():
    taken = SnapshotHistory()
    for step in range(3):
        for rank, delay in ((0, 0.0), (1, 0.2)):
            taken.note(rank, (0, step), step + delay, ["0", "1"])
    assert [taken.trusted("1", since, [0, 1]) for since in (0.1, 1.1, 1.3, 9)] == [
        None,
        (0, 0),
        (0, 1),
        (0, 2),
    ]
    assert taken.trusted("1", 9, [0, 1, 2]) is None
    assert not taken.has_used("2", 0)

    taken.begin((0, 2), [])  # The ranks have moved away, with a snapshot that is in doubt.
    assert (taken.has_used("1", 1.3), taken.trusted("1", 1.3, [])) == (True, (0, 1))
    taken.begin((0, 7), [4])
    assert (taken.has_used("1", 1.3), taken.trusted("1", 1.3, [4])) == (False, (0, 7))


@pytest.mark.parametrize(
    ("port", "expected"),
    [
        (lambda now: {"is_up": False}, {}),
        (lambda now: {"is_up": not 100 <= now < 120}, {}),
        (lambda now: {"is_up": now < 100}, {"ib_down": 130}),
        (lambda now: {"link_downed": 9 + now // 100}, {"ib_flap": 300}),
        (lambda now: {"link_downed": "N/A (no PMA)", "is_up": now % 100 != 50}, {"ib_flap": 250}),
        (lambda now: {"symbol_error": 500 + 10**4 * (now >= 100)}, {}),
        (lambda now: {"symbol_error": 100 * now}, {"ib_errors": 125}),
        (
            lambda now: {"symbol_error": min(65535, 1667 * now)},
            {"ib_saturated": 40, "ib_errors": 125},
        ),
        (lambda now: {"symbol_error": 65535}, {"ib_saturated": 0}),
        (lambda now: {"symbol_error": min(65535, 65435 + now)}, {"ib_saturated": 100}),
        (lambda now: {"hw": {"rx_icrc_encapsulated": 100 * now}}, {"ib_errors": 125}),
        (lambda now: {"hw": {"local_ack_timeout_err": 100 * now}}, {"ib_retransmits": 125}),
        (lambda now: {"hw": {"retrans_timeout_events": 100 * now}}, {"ib_retransmits": 125}),
        (lambda now: {"hw": {"rdma_write_wr_err": 100 * now}}, {"ib_errors": 125}),
        (lambda now: {"hw": {"rx_bytes": 10**9 * now, "retrans_pkts": 100 * now}}, {}),
        (lambda now: {"rate": 400 if now < 100 else 200}, {"ib_slow": 130}),
    ],
)
def test_ports(tmp_path, port, expected):
    ports = Ports(HealthSettings(infiniband=str(tmp_path)))

    def look(now):
        write_port(tmp_path, "mlx5_0", **port(now))
        return ports.look(now).signs

    assert first_found(look) == expected


def test_an_adapter_that_has_gone_is_down(tmp_path):
    ports = Ports(HealthSettings(infiniband=str(tmp_path)))
    write_port(tmp_path, "mlx5_0")
    assert ports.look(0).signs == ()
    shutil.rmtree(tmp_path / "mlx5_0")
    assert [sign.text for sign in ports.look(5).signs] == ["port mlx5_0:1 is down (it has gone)"]


def test_ignored_ports_are_not_read_and_do_not_count_towards_the_sites_minimum(tmp_path):
    ports = Ports(HealthSettings(infiniband=str(tmp_path), ignore_devices=("mlx5_1", "*_2:1"), min_ports=2))
    for device in ("mlx5_0", "mlx5_1", "mlx5_2", "mlx5_10"):
        write_port(tmp_path, device)
    assert ports.look(0).signs == ()
    assert [port.name for port in ports.summary] == ["mlx5_0:1", "mlx5_10:1"]
    write_port(tmp_path, "mlx5_10", is_up=False)
    assert ports.look(5).signs[-1].text == "1 port is up, and health.min_ports is 2"


def test_counters_that_keep_failing_are_left_alone_and_named(tmp_path):
    ports = Ports(HealthSettings(infiniband=str(tmp_path)))
    write_port(tmp_path, "mlx5_0", link_downed="", symbol_error="")
    for now in range(3):
        ports.look(now)
    write_port(tmp_path, "mlx5_0", symbol_error=65535)
    look = ports.look(3)
    assert (look.signs, look.gaps) == ((), ("no error counter can be read for port mlx5_0:1",))


@pytest.mark.parametrize(
    ("later", "change", "expected"),
    [
        (300, {}, []),
        (300, {"is_up": False}, ["ib_down"]),
        (300, {"link_downed": 12}, ["ib_flap"]),
        (3000, {"link_downed": 12}, []),
        (300, {"symbol_error": 65535}, ["ib_errors", "ib_saturated"]),
        (300, {"symbol_error": 30000}, []),
    ],
)
def test_a_later_process_sees_what_has_become_of_a_port_that_was_up(tmp_path, later, change, expected):
    settings = HealthSettings(infiniband=str(tmp_path))
    write_port(tmp_path, "mlx5_0")
    write_port(tmp_path, "uncabled", is_up=False)
    (first := Ports(settings)).look(0)
    write_port(tmp_path, "mlx5_0", **change)
    second = Ports(settings, first.sightings)
    second.look(later)
    assert [sign.signal for sign in second.look(later + 100).signs] == expected


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ([("0x030000", "0x1a03")], None),
        ([("0x030000", "0x1a03"), ("0x120000", "0x1002")], False),
        ([("0x038000", "0x8086"), ("0x030200", "0x10de")], True),
        ([("0x060400", "0x10de")], None),
    ],
)
def test_the_pci_bus_tells_whose_gpus_slurm_counts(tmp_path, monkeypatch, devices, expected):
    monkeypatch.setattr("torchpass_launcher.health.expected._PCI_DEVICES", tmp_path)
    for number, (kind, vendor) in enumerate(devices):
        (device := tmp_path / str(number)).mkdir()
        (device / "class").write_text(f"{kind}\n")
        (device / "vendor").write_text(f"{vendor}\n")
    assert has_nvidia_cards() is expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["true"], None),
        (
            ["sh", "-c", "head -c 300000 /dev/zero; echo; echo full >&2; exit 3"],
            'exits with status 3 ("full")',
        ),
        (["sh", "-c", r"printf '\033[2J\377'; false"], 'exits with status 1 ("\\x1b[2J\ufffd")'),
        (["sh", "-c", "kill -USR1 $$"], None),
        (["sh", "-c", "kill -SEGV $$"], "has crashed with SIGSEGV"),
        (["/no/such"], "cannot be run: /no/such: No such file or directory"),
    ],
)
def test_checks(command, expected):
    look = next(Check(HealthCheck("a", tuple(command), 60), 1, os.environ).looks())
    texts = [finding.text for finding in Judge(POLICY).weigh(look.signs, 0)[0]]
    assert texts == ([f"the check a {expected}"] if expected else [])


def test_a_check_runs_beside_a_connection_to_each_of_a_thousand_nodes():
    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    try:
        while not held or held[-1] < 1024:
            held.append(os.open(os.devnull, os.O_RDONLY))
        (sign,) = next(
            Check(HealthCheck("a", ("sh", "-c", "echo no; exit 3"), 60), 1, os.environ).looks()
        ).signs
    finally:
        for descriptor in held:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sign.text == 'the check a exits with status 3 ("no")'


def test_a_check_that_hangs_fails_and_is_killed_with_its_children(tmp_path):
    command = ("sh", "-c", f"sleep 600 & echo $! > {tmp_path}/pid; wait")
    (sign,) = next(Check(HealthCheck("a", command, 0.5), 1, os.environ).looks()).signs
    assert sign.text == "the check a has not ended within 0.5 s"
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())), "the child to end")


@pytest.mark.parametrize(("failures", "acted_on_after"), [(1, 10 + 5 + 60), (2, 10)])
def test_a_slow_check_is_given_its_second_run_unless_that_is_stuck(failures, acted_on_after):
    settings = Settings(health=HealthSettings(interval=5, checks=(HealthCheck("a", ("false",), 60),)))
    job, judge = job_with(settings=settings), Judge(POLICY)
    for _ in range(failures):
        findings, _ = judge.weigh([Sign("check", "a", "the check a fails")], 0)
        health.take_report(job, job.nodes["n2"], p.Health(findings))
    for job.now, is_sick in ((acted_on_after - 1, False), (acted_on_after, True)):
        health.review(job)
        assert bool(job.nodes["n2"].worst_finding) == is_sick


def load_policy(directory, entries):
    (directory / "site.yaml").write_text(f"health:\n  policy: [{entries}]\n")
    return Policy(loader.load_alone(str(directory / "site.yaml")).settings.health)


def test_a_site_overrides_single_fields_and_single_xids(tmp_path):
    entries = (
        "{name: ecc_corrected, sustain: 5m}, {name: xid_fatal, action: Move}, {name: xid_79, action: log}"
    )
    policy = load_policy(tmp_path, entries)
    assert policy.rule("ecc_corrected") == Rule("move", limit=100, sustain=300)
    assert [policy.rule(f"xid_{code}").action for code in (79, 119, 48, 999)] == [
        "log",
        "move",
        "fail",
        "log",
    ]


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ("{name: ecc_corected, action: log}", "is not a signal. Did you mean ecc_corrected?"),
        ("{name: check, action: drain}", "Write ignore, log, move or fail."),
        ("{name: xid_31, action: move}", "is a fault of the program"),
        ("{name: xid_application, action: fail}", "is a fault of the program"),
        ("{name: gpu_lost, limit: 3}", "has no limit"),
        ("{name: ib_flap, limit: 0}", "would always fire"),
        ("{name: xid_48, sustain: 1m}", "counts as soon as it happens"),
    ],
)
def test_a_bad_rule_is_refused_with_its_line(tmp_path, entry, complaint):
    with pytest.raises(UsageError, match=rf"site.yaml:2: health.policy\[0\].*{re.escape(complaint)}"):
        load_policy(tmp_path, entry)


def test_the_manuals_table_is_the_policy():
    page = (ROOT / "docs" / "health.md").read_text()
    rows = re.findall(
        r"^\| `(\w+)` \|.*\| (ignore|log|move|fail) \| (\S*) ?\| (\S*) ?\|$", page, re.MULTILINE
    )
    assert rows == [
        (name, rule.action, str(rule.limit or ""), format_duration(rule.sustain) if rule.sustain else "")
        for name, rule in RULES.items()
    ]
