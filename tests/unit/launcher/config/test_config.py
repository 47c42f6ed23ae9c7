import argparse
import codecs
import io
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck as HypothesisCheck
from hypothesis import given, strategies
from hypothesis import settings as hypothesis_settings

from support.paths import ROOT
from torchpass_launcher.cli import config as config_command
from torchpass_launcher.config import command_line, loader
from torchpass_launcher.config.command_line import with_join_timeout
from torchpass_launcher.config.settings import HealthCheck, Settings, flatten
from torchpass_launcher.errors import UsageError

ANNOTATED_FILE = ROOT / "etc" / "config.yaml"

SAMPLE = """\
# Café cluster
slurm:
  poll_interval: 20
  release_drained: false
spares:
  partition: gpu
health:
  checks:
    - {name: scratch, command: [test, -d, /scratch], timeout: 1.5}
"""
SAMPLE_VALUES = flatten(Settings()) | {
    "slurm.poll_interval": 20.0,
    "slurm.release_drained": False,
    "spares.partition": "gpu",
    "health.checks": (HealthCheck("scratch", ("test", "-d", "/scratch"), 1.5),),
}


@pytest.fixture(autouse=True)
def system_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TORCHPASS_CONFIG", raising=False)
    monkeypatch.delenv("SLURM_JOB_PARTITION", raising=False)
    monkeypatch.setattr(loader, "SYSTEM_FILE", "system.yaml")
    return Path("system.yaml")


def write(content, name="site.yaml"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def values_of(content):
    return flatten(loader.load(write(content), {}).settings)


def setting(key, text):
    section, name = key.split(".")
    return f"{section}:\n  {name}: {text}\n"


def check_running(command):
    return setting("health.checks", f"[{{name: a, command: {command}}}]")


def refusal(site_config, env=None):
    with pytest.raises(UsageError) as caught:
        loader.load(site_config, env or {})
    message = str(caught.value)
    assert message.isprintable()
    assert len(message) < 400
    return message


def torchpass(*argv):
    parser = argparse.ArgumentParser()
    config_command.add_parser(parser.add_subparsers())
    args = parser.parse_args(argv)
    return args.handler(args)


def test_without_files_the_defaults_apply():
    loaded = loader.load(None, {"TORCHPASS_CONFIG": ""})
    assert loaded.settings == Settings()
    assert loaded.origins == dict.fromkeys(flatten(Settings()), "default")


def test_the_annotated_file_has_every_key_at_its_default():
    loaded = loader.load_alone(str(ANNOTATED_FILE))
    assert loaded.settings == Settings()
    assert [key for key, origin in loaded.origins.items() if origin == "default"] == []


def test_settings_survive_the_relay_to_agents():
    settings = loader.load(write(SAMPLE), {}).settings
    assert msgspec.json.decode(msgspec.json.encode(settings), type=Settings) == settings


def test_the_loader_imports_neither_torch_nor_rich():
    code = "import sys, torchpass_launcher.config.loader; print({'torch', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_later_file_wins_key_by_key(system_file):
    write(SAMPLE, system_file)
    loaded = loader.load(write("slurm:\n  poll_interval: 3\nspares:\n  partition: null\nhealth:\n"), {})
    assert flatten(loaded.settings) == SAMPLE_VALUES | {"slurm.poll_interval": 3, "spares.partition": None}
    assert loaded.origins["slurm.poll_interval"] == "site.yaml:2"
    assert loaded.origins["slurm.release_drained"] == "system.yaml:4"
    assert loaded.origins["heartbeat.timeout"] == "default"


BY_PARTITION = """\
partitions:
  big:
    slurm: {poll_interval: 60}
    heartbeat: {timeout: 30}
    locked: [move]
slurm: {poll_interval: 20}
locked: [slurm.poll_interval]
"""


def test_a_partition_wins_over_its_own_file_and_not_over_the_next(system_file):
    write(BY_PARTITION, system_file)
    for partition, expected in {"big": (60, 30), "small": (20, 10)}.items():
        settings = loader.load(None, {"SLURM_JOB_PARTITION": partition}).settings
        assert (settings.slurm.poll_interval, settings.heartbeat.timeout) == expected
    assert loader.load(write("heartbeat: {timeout: 5}"), {}, "big").settings.heartbeat.timeout == 5


def test_a_locked_key_can_be_repeated_but_not_changed(system_file):
    write(BY_PARTITION, system_file)
    big = {"SLURM_JOB_PARTITION": "big"}
    assert (
        loader.load(write("slurm: {poll_interval: 1m}"), big).origins["slurm.poll_interval"]
        == "system.yaml:3"
    )
    for attempt in (
        "locked: []\nslurm: {poll_interval: 1}",
        "partitions:\n  big: {slurm: {poll_interval: 1}}",
    ):
        assert refusal(write(attempt), big).startswith(
            "site.yaml:2: slurm.poll_interval: locked by system.yaml:7."
        )
    assert "locked by system.yaml:5" in refusal(write("move: {pause_timeout: 1}"), big)
    assert loader.load("site.yaml", {}).settings.move.pause_timeout == 1


def test_the_cap_on_spares_locks_itself(system_file):
    write("spares: {max: 2}", system_file)
    assert "spares.max: locked by system.yaml:1" in refusal(write("spares: {max: null}"))


def test_a_flag_cannot_change_a_locked_key():
    command = command_line.parse(["--rdzv-conf", "timeout=7", "train.py"], {})
    assert with_join_timeout(command, Settings(), {}).launch.join_timeout == 7
    loaded = loader.load(write("locked: launch"), {})
    with pytest.raises(UsageError, match=r"locked by site\.yaml:1"):
        with_join_timeout(command, loaded.settings, loaded.locks)


def test_show_gives_a_partitions_values_and_locks(system_file, capsys):
    write(BY_PARTITION, system_file)
    assert torchpass("config", "show", "--partition", "big") == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "poll_interval: 1m # system.yaml:3, locked by system.yaml:7" in lines


def test_the_flag_replaces_the_variable():
    env = {"TORCHPASS_CONFIG": write(SAMPLE, "env.yaml")}
    assert flatten(loader.load(None, env).settings) == SAMPLE_VALUES
    assert loader.load(write(""), env).settings == Settings()


def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert flatten(loader.load(f"~/{write(SAMPLE)}", {}).settings) == SAMPLE_VALUES


SAVED_FORMS = {
    "clean": SAMPLE,
    "bom": codecs.BOM_UTF8 + SAMPLE.encode(),
    "utf-16": SAMPLE.encode("utf-16"),
    "tabs as the indentation of comments": SAMPLE.replace("\n", "\n\t# note\n"),
    "crlf": SAMPLE.replace("\n", "\r\n"),
    "cr": SAMPLE.replace("\n", "\r"),
    "no final newline": SAMPLE.rstrip(),
    "document markers": f"---\n{SAMPLE}---\n",
    "tabs after colons": SAMPLE.replace(": ", ":\t"),
    "tabs before comments": SAMPLE.replace("\n", "\t# note\n\t\n"),
    "quoted": SAMPLE.replace("20", '"20"').replace("false", "'no'"),
    "empty section": SAMPLE + "move:\n",
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_files_as_people_save_them(form):
    assert values_of(SAVED_FORMS[form]) == SAMPLE_VALUES


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-32", "cp1252"])
def test_an_encoding_is_never_guessed(encoding):
    assert refusal(write(SAMPLE.encode(encoding))).endswith("saved as UTF-8.")


@pytest.mark.parametrize("content", ["", "\n", "# nothing\n", "---\n", "{}", "health:\n  checks:\n"])
def test_empty_files_change_nothing(content):
    assert values_of(content) == flatten(Settings())


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("heartbeat.timeout", "500ms", 0.5),
        ("heartbeat.timeout", "30s", 30),
        ("heartbeat.timeout", "30 s", 30),
        ("heartbeat.timeout", "5m", 300),
        ("heartbeat.timeout", "5 Minutes", 300),
        ("heartbeat.timeout", "1.1h", 3960),
        ("heartbeat.timeout", "1e3", 1000),
        ("heartbeat.timeout", "010", 10),
        ("recovery.hang_timeout", "2m", 120),
        ("recovery.hang_timeout", "~", None),
        ("recovery.max_requeues", "0", 0),
        ("recovery.max_requeues", "010", 10),
        ("snapshots.directory", "/scratch/my snapshots", "/scratch/my snapshots"),
        ("snapshots.directory", "null", None),
        ("snapshots.time_limit_lead", "10m", 600),
        *(("snapshots.overhead", text, 0.005) for text in ("0.5%", "0.5 %", "'.5%'", "0.005")),
        ("slurm.release_drained", "Off", False),
        ("slurm.release_drained", "YES", True),
        ("spares.partition", "no", "no"),
        ("spares.partition", "010", "010"),
        ("spares.partition", "'null'", "null"),
        ("move.setup_record_limit", "512MiB", 512 * 2**20),
        ("move.setup_record_limit", "512M", 512 * 2**20),
        ("move.setup_record_limit", "1.5 GB", 1_500_000_000),
        ("move.setup_record_limit", "0", 0),
        ("network.port_range", "20000 - 20007", (20000, 20007)),
    ],
)
def test_spellings_of_values(key, text, expected):
    assert values_of(setting(key, text))[key] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[sleep, 1]", ("sleep", "1")),
        ("[true]", ("true",)),
        ("[echo, 010, 1:30, 1.10, no, null, '']", ("echo", "010", "1:30", "1.10", "no", "null", "")),
        ("[smi, '--query=a,b']", ("smi", "--query=a,b")),
        ("['/opt/my tools/check']", ("/opt/my tools/check",)),
    ],
)
def test_a_command_is_kept_as_typed(text, expected):
    assert values_of(check_running(text))["health.checks"] == (HealthCheck("a", expected, 10.0),)


def test_the_hook_is_a_command_or_nothing(capsys):
    for text, hook in (("[alert, '$x y']", ("alert", "$x y")), ("null", None)):
        assert torchpass("config", "show", "--site-config", write(setting("monitoring.hook", text))) == 0
        assert values_of(capsys.readouterr().out)["monitoring.hook"] == hook
    assert "expected a command as a list" in refusal(write(setting("monitoring.hook", "alert --now")))


def test_aliases_and_merges_are_followed():
    checks = "[&first {name: a, command: [ls], timeout: 3}, {<<: *first, name: b}]"
    assert values_of(setting("health.checks", checks))["health.checks"][1] == HealthCheck("b", ("ls",), 3.0)


@pytest.mark.parametrize(
    ("key", "text", "cause"),
    [
        *(("heartbeat.timeout", text, "not a positive duration") for text in ("0", "-5", "-1m")),
        *(
            ("heartbeat.timeout", text, "not a duration")
            for text in (".nan", ".inf", "inf", "true", "1,5", "0x10", "5 weeks", "''")
        ),
        ("heartbeat.timeout", "1e999", "too long"),
        ("heartbeat.timeout", "1:30", "hours or minutes"),
        ("heartbeat.timeout", "", "has no value"),
        ("heartbeat.timeout", "[1]", "found a list"),
        ("heartbeat.timeout", "!!python/object/apply:os.getcwd []", "tag"),
        ("heartbeat.timeout", "*missing", "refers to no value"),
        ("heartbeat.timeout", "{{ timeout }}", "a key must be a word"),
        ("heartbeat.timeout", '"\\e[2J\\n"', '"\\x1b[2J\\n"'),
        *(("recovery.max_requeues", text, "not a count") for text in ("-1", "1.5", "true", "9" * 30)),
        *(("snapshots.directory", text, "not an absolute path") for text in ("scratch", "~/scratch")),
        ("snapshots.directory", "/scratch/$USER", "holds a variable"),
        *(("snapshots.overhead", text, "not a share") for text in ("1", "5", "1%%", "1,5%", "auto")),
        *(("snapshots.overhead", text, "out of range") for text in ("0%", "0", "-1%", "101%")),
        ("slurm.node_state_file", "nodes.json", "not an absolute path"),
        ("network.port_range", "20000", "not a range"),
        *(("network.port_range", text, "out of range") for text in ("80-2000", "60000-65536")),
        *(("network.port_range", text, "too narrow") for text in ("20000-20006", "30000-20000")),
        ("slurm.release_drained", "maybe", "true or false"),
        ("spares.partition", "two words", "not a name"),
        ("recovery.cold_restart", "true", "Write auto, always or never"),
        ("spares.partition", "\u201cgpu\u201d", "curly quotes"),
        ("move.setup_record_limit", "-1", "out of range"),
        ("move.setup_record_limit", "1e999", "not a size"),
        ("move.setup_record_limit", "1.5", "whole bytes"),
        ("health.checks", "{name: a}", "expected a list"),
        ("health.checks", "[{name: a}]", "has no command"),
        ("health.checks", "[{name: '', command: [ls]}]", "is empty"),
        ("health.checks", "[{name: a, comand: [ls]}]", "Did you mean command?"),
        ("health.checks", "[{name: a, command: [ls]}, {name: a, command: [df]}]", "used twice"),
        ("health.checks", "&loop [*loop]", "refers to no value"),
        ("health.checks", "[" * 30 + "]" * 30, "nested"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_value_is_named_with_file_line_and_key(key, text, cause):
    message = refusal(write(setting(key, text)))
    assert message.startswith(f"site.yaml:2: {key}")
    assert cause in message


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("[]", "an empty list"),
        ("test -d /scratch", "[sh, -c,"),
        ("[test -d /scratch]", "Put commas between"),
        ("[nvidia-smi, --query-gpu=name,uuid]", "splits"),
        ("[test,\xa0-d]", "no-break space"),
        ("[grep, error: 1]", "Put it in quotes"),
        ("[test, ! -e, /x]", 'tag "!"'),
        ('[echo, "\\0"]', "not text"),
    ],
)
def test_a_command_that_would_not_run_as_meant(command, cause):
    message = refusal(write(check_running(command)))
    assert message.startswith("site.yaml:2: health.checks[0].command")
    assert cause in message


@pytest.mark.parametrize(
    ("content", "start"),
    [
        ("slrum:\n", "1: slrum: unknown key. Did you mean slurm?"),
        ("slurm:\n  pol_interval: 1", "2: slurm.pol_interval: unknown key. Did you mean poll_interval?"),
        ("slurm:\n  Poll-Interval: 1", "2: slurm.Poll-Interval: unknown key. Did you mean poll_interval?"),
        ("slurm:\n  partition: a", "2: slurm.partition: unknown key. Did you mean spares.partition?"),
        ("slurm:\n  partiton: a", "2: slurm.partiton: unknown key. Did you mean spares.partition?"),
        ("poll_interval: 1", "1: poll_interval: unknown key. Did you mean slurm.poll_interval?"),
        ("heartbeat.timeout: 1", "1: heartbeat.timeout: unknown key. Did you mean heartbeat.timeout? Write"),
        ("slurm:\n  health:\n", "2: slurm.health: unknown key. It is a section"),
        ("move\u200b:", "1: move\\u200b: unknown key. It holds an invisible"),
        ("heartbeat:\n\xa0\xa0timeout: 1", "2: a no-break space"),
        (
            "move:\n  pause_timeout: 1\n  retry_interval:\xa01\nslurm:",
            r'3: not valid YAML at "retry_interval:\xa01"',
        ),
        ("```yaml\nmove:\n```", '1: not valid YAML at "```yaml"'),
        ("heartbeat:\n  timeout: 1\n  timeout: 2", "3: heartbeat.timeout: duplicate key, first on line 2."),
        ("move:\nslurm:\nmove:\n", "3: move: duplicate key, first on line 1."),
        ("heartbeat:\n  timeout:10", '2: heartbeat: expected keys, found "timeout:10".'),
        ("partitons:", "1: partitons: unknown key. Did you mean partitions?"),
        ("partitions: [gpu]", "1: partitions: expected partitions, found a list."),
        ("partitions:\n  a,b:", '2: partitions: "a,b" is not one partition'),
        ("partitions:\n  a:\n    spares: {max: x}", '3: partitions.a.spares.max: "x" is not a count.'),
        ("partitions:\n  a:\n    partitions:", "3: partitions.a.partitions: unknown key."),
        (
            "locked: [poll_interval]",
            '1: locked: "poll_interval" is no key or section. Did you mean slurm.poll',
        ),
        ("locked:\n- helth", '2: locked: "helth" is no key or section. Did you mean health?'),
        ("locked: {slurm: true}", "1: locked: expected a key's name"),
        ("- slurm", "1: expected keys, found a list."),
        ("heartbeat:\n\ttimeout: 1", r'2: not valid YAML at "\ttimeout: 1"'),
        ('spares:\n  partition: "\\ud800"', "2: not valid YAML"),
        ("spares:\n  partition: " + "[" * 5000, "2: "),
        ("slurm:\n---\nmove:\n", "2: a second YAML document"),
        ("spares:\n  partition: 'gpu\nmove:\n", '2: not valid YAML at "partition: \'gpu"'),
        ('spares:\n  partition: "\\UFFFFFFFF"', r'2: not valid YAML at "partition: "\UFFFFFFFF""'),
        (b"spares:\n  partition: caf\xe9", "2: this line holds a byte that is not text."),
        (b"\x7fELF\x02\x01\x01\0\0", "1: this line holds a byte that is not text."),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_layout_is_explained(content, start):
    assert refusal(write(content)).startswith(f"site.yaml:{start}")


def test_an_alias_bomb_is_refused():
    levels = [f"a{level}: &a{level} [{f'*a{level - 1}, ' * 9}]" for level in range(1, 12)]
    assert "aliases expand" in refusal(write("\n".join(["a0: &a0 x", *levels])))


def test_a_path_that_is_no_configuration(tmp_path):
    assert refusal("gone\n.yaml").startswith("gone\\n.yaml (from --site-config): no such file.")
    assert "(from TORCHPASS_CONFIG): no such file" in refusal(None, {"TORCHPASS_CONFIG": "gone.yaml"})
    assert "is a directory" in refusal(str(tmp_path))
    assert "cannot be read" in refusal(write("") + "/inside")
    assert "too large" in refusal(write("#" * 300_000))
    assert refusal("").startswith("--site-config is empty.")


def test_a_system_file_that_is_a_broken_link_is_not_skipped(system_file):
    system_file.symlink_to("unmounted/config.yaml")
    assert refusal(None).startswith("system.yaml: no such file.")


@hypothesis_settings(deadline=None, suppress_health_check=[HypothesisCheck.function_scoped_fixture])
@given(
    position=strategies.integers(0, len(SAMPLE)),
    damage=strategies.text("\t\n :,-[]{}&*!|>'\"%#?<\\\x1b\x85a1", max_size=6).map(str.encode)
    | strategies.binary(max_size=4),
)
def test_a_damaged_file_loads_or_gives_one_line(position, damage):
    data = SAMPLE.encode()
    try:
        settings = loader.load(write(data[:position] + damage + data[position:]), {}).settings
    except UsageError as error:
        assert str(error).startswith("site.yaml:")
        assert str(error).isprintable()
    else:
        assert msgspec.json.decode(msgspec.json.encode(settings), type=Settings) == settings


def test_check_reads_a_named_file_alone(system_file, capsys):
    write("broken", system_file)
    assert torchpass("config", "check", write(SAMPLE)) == 0
    out, err = capsys.readouterr()
    assert out == "site.yaml: ok\n"
    assert err == ""


def test_check_without_a_file_reads_what_a_job_would(system_file, monkeypatch, capsys):
    assert torchpass("config", "check") == 0
    assert "the defaults apply" in capsys.readouterr().out
    write("", system_file)
    monkeypatch.setenv("TORCHPASS_CONFIG", write(""))
    assert torchpass("config", "check") == 0
    assert capsys.readouterr().out == "system.yaml: ok\nsite.yaml: ok\n"
    write("broken", system_file)
    with pytest.raises(UsageError, match=r"^system\.yaml:1: "):
        torchpass("config", "check")


def test_show_gives_each_value_and_its_origin(capsys):
    assert torchpass("config", "show", "--site-config", write(SAMPLE)) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "poll_interval: 20s # site.yaml:3" in lines
    assert "setup_record_limit: 1GiB # default" in lines


def test_show_on_an_ascii_terminal_keeps_the_settings(monkeypatch):
    content = SAMPLE.replace("name: scratch", "name: caf\xe9 \U0001f468\u200d\U0001f52c")
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    torchpass("config", "show", "--site-config", write(content))
    assert values_of(terminal.buffer.getvalue()) == values_of(content)


def test_show_prints_a_harmless_file_with_the_same_settings(capsys):
    content = (
        SAMPLE + '    - {name: é, command: [echo, "\\e[2J\\x9b\\u202e"]}\nrecovery: {hang_timeout: 90}\n'
    ) + "network: {port_range: 20000-20999}"
    torchpass("config", "show", "--site-config", write(content))
    shown = capsys.readouterr().out
    assert shown.replace("\n", "").isprintable()
    assert values_of(shown) == values_of(content)


@pytest.mark.parametrize(
    "newer",
    [
        "quantum:\n  qubits: 3\n",
        "network:\n  colour: red\n",
        "partitions:\n  a:\n    quantum: {}\n",
        "locked: [quantum.qubits]\n",
    ],
)
def test_a_newer_releases_key_is_skipped_by_a_job_and_fails_the_check(newer):
    loaded = loader.load(write(SAMPLE + newer), {})

    assert flatten(loaded.settings) == SAMPLE_VALUES
    [warning] = loaded.warnings()
    assert warning.startswith("site.yaml:1") and "skipped" in warning
    with pytest.raises(UsageError, match=r"site\.yaml:1"):
        config_command._check(argparse.Namespace(file="site.yaml", partition=None))


def test_an_unknown_key_is_shown_beside_the_known_ones():
    [unknown] = loader.load(write("heartbeat:\n  colour: 1"), {}).unknown
    assert unknown == "site.yaml:2: heartbeat.colour: unknown key. The keys here are timeout."


def test_no_unknown_key_in_the_systems_file_stops_a_job(system_file):
    system_file.write_text(SAMPLE.replace("timeout", "timeouts"))
    loaded = loader.load(None, {})

    assert (loaded.settings.slurm.poll_interval, len(loaded.settings.health.checks)) == (20, 1)
    assert "health.checks[0].timeouts: unknown key" in loaded.warnings()[0]
