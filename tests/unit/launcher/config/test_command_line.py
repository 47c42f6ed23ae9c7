import subprocess
import sys
from importlib import metadata

import pytest

from support.local_job import BIN
from torchpass_launcher.config import command_line
from torchpass_launcher.config.command_line import CommandLine, help_text, parse, with_join_timeout
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.errors import UsageError


def torchrun_parser():
    from torch.distributed.run import get_args_parser

    return get_args_parser()


def test_a_script_alone_gets_the_defaults():
    assert parse(["train.py"], {}) == CommandLine(script="train.py")


@pytest.mark.parametrize(
    "line",
    [
        "--spares 1 --spare-gpus 2 --tee 3 --transparent --snapshot-every 0 --state-dir s --resume r "
        "--site-config c --srun-args --mpi=pmix t.py",
        "--spares=1 --spare_gpus=2 --transparent --snapshot_every=0 --state_dir=s --resume=r "
        "--site_config=c --srun_args=--mpi=pmix --tee 3 t.py",
    ],
)
def test_our_flags_are_read_and_kept_from_torchrun(line):
    assert parse(line.split(), {}) == CommandLine(
        spares=1,
        spare_gpus=2,
        transparent=True,
        snapshot_every=0,
        state_dir="s",
        resume="r",
        site_config="c",
        srun_args=["--mpi=pmix"],
        options=["--tee", "3"],
        script="t.py",
    )


def test_srun_args_are_split_as_by_a_shell_and_add_up():
    command = parse(["--srun-args", "--comment 'a b' -l", "--srun-args=-v", "t.py"], {})
    assert command.srun_args == ["--comment", "a b", "-l", "-v"]


def test_everything_after_the_script_is_untouched():
    rest = ["--", "--r=16", "--spares", "9", "-m", "--help", "", "--nnodes=x"]
    assert parse(["t.py", *rest], {}) == CommandLine(script="t.py", script_args=rest)


def test_a_double_dash_ends_the_options():
    command = parse(["--standalone", "--", "-odd.py", "x"], {})
    assert (command.options, command.script, command.script_args) == (["--standalone"], "-odd.py", ["x"])


@pytest.mark.parametrize(
    ("line", "env"),
    [
        ("--nnodes 2:4 --node_rank=1 --rdzv_backend c10d --rdzv-endpoint=h:1 --rdzv-id 7 t.py a", {}),
        ("--nn=3 --node- 2 --rdzv-e h --rdzv_c a=b --master-a m --master_p 5 --local-a l t.py", {}),
        ("--stand --nproc_per 4 --start-m fork --mod pkg.mod -m", {}),
        ("-r 3 -t3 -m pkg", {}),
        ("-mr 3 pkg", {}),
        ("-mt3 pkg x", {}),
        ("--no_python --virtual-local-rank --role trainer env", {}),
        ("--run-p --nnodes 1 --nnodes 2 t.py", {}),
        ("t.py", {"PET_NNODES": "2", "PET_MASTER_PORT": "7", "PET_STANDALONE": "1", "PET_MODULE": "1"}),
        ("--nnodes 3 --standalone t.py", {"PET_NNODES": "2", "PET_STANDALONE": "0", "PET_RUN_PATH": "0"}),
    ],
)
def test_it_agrees_with_torchruns_parser(line, env, monkeypatch):
    from torch.distributed.run import parse_min_max_nnodes

    for name, value in env.items():
        monkeypatch.setenv(name, value)
    theirs = vars(torchrun_parser().parse_args(line.split()))
    theirs["nnodes"] = parse_min_max_nnodes(theirs["nnodes"])
    theirs["master_port"] = theirs["master_port"] or 29500
    defaults = {"nnodes": (1, 1), "node_rank": 0, "rdzv_id": "none", "master_addr": "127.0.0.1"}
    defaults["master_port"] = 29500

    ours = parse(line.split(), env)

    for name in theirs.keys() & set(CommandLine.__struct_fields__):
        value = getattr(ours, name)
        assert (defaults.get(name) if value is None else value) == theirs[name], name
    assert (ours.script, ours.script_args) == (theirs["training_script"], theirs["training_script_args"])
    assert [*ours.options, ours.script, *ours.script_args] == line.split()


def test_the_tables_match_the_installed_torchrun():
    options = [action for action in torchrun_parser()._actions if action.option_strings]
    names = {action.dest.replace("_", "-"): action for action in options}
    switches = {name for name, action in names.items() if action.nargs == 0}
    short = {
        spelling[1]: name
        for name in switches
        for spelling in names[name].option_strings
        if len(spelling) == 2
    }

    assert switches == set(command_line.SWITCHES)
    assert short == command_line.SHORT_SWITCHES
    assert {action.nargs for action in options} == {0, None}
    assert set(command_line.EARLY_OPTIONS) <= names.keys() - switches


def test_no_option_of_torchrun_is_mistaken_for_another():
    parser = torchrun_parser()
    for action in parser._actions:
        if action.nargs is None and action.option_strings and action.dest != "nnodes":
            for spelling in action.option_strings:
                command = parse([spelling, "1", "t.py"], {})
                unchanged = CommandLine(options=[spelling, "1"], script="t.py")
                changed = {
                    f for f in command.__struct_fields__ if getattr(command, f) != getattr(unchanged, f)
                }
                assert changed <= {action.dest}


@pytest.mark.parametrize(
    ("line", "env", "named"),
    [
        ("", {}, "no script"),
        ("--bogus t.py", {}, "--bogus t.py"),
        ("--nnodes --standalone t.py", {}, "--nnodes needs a value"),
        ("--spares t.py x", {}, "--spares is 't.py'"),
        ("--spares -1 t.py", {}, "--spares is '-1'"),
        ("--state-dir --tee 3 t.py", {}, "--state-dir needs a value"),
        ("--resume= t.py", {}, "--resume needs a value"),
        ("--transparent --no_transparent t.py", {}, "contradict"),
        ("--transparent=1 t.py", {}, "takes no value"),
        ("--srun-args 'open t.py", {}, "closing quotation"),
        ("--nnodes 0 t.py", {}, "--nnodes is '0'"),
        ("--nnodes 4:2 t.py", {}, "MIN <= MAX"),
        ("--nnodes 1:2:3 t.py", {}, "--nnodes"),
        ("--master-port 70000 t.py", {}, "65535"),
        ("--rdzv x t.py", {}, "--rdzv-backend or"),
        ("t.py", {"PET_STANDALONE": "yes"}, "PET_STANDALONE"),
        ("t.py", {"PET_NODE_RANK": "x"}, "--node-rank"),
    ],
)
def test_bad_usage_gets_one_line(line, env, named):
    with pytest.raises(UsageError) as raised:
        parse(line.split(), env)
    assert named in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("line", ["-h", "--help", "--he", "--spares 1 -mh"])
def test_help_needs_no_script(line):
    assert parse(line.split(), {}).help


def test_help_lists_our_flags_and_then_torchruns():
    text = help_text()
    assert text.index("--spare-gpus N") < text.index("--nproc-per-node")


def test_help_works_without_torch(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    text = help_text()
    assert "--spares N" in text
    assert "needs torch" in text


def test_what_the_launcher_and_the_agent_use_imports_no_torch():
    program = (
        "import sys, torchpass_launcher.config.command_line, torchpass_launcher.forkserver.client, "
        "torchpass_launcher.reaping; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize("program", ["torchpass", "torchpass-run"])
def test_both_commands_tell_their_release(program):
    said = subprocess.check_output([BIN / program, "--version"], text=True)
    assert said == f"torchpass-hpc {metadata.version('torchpass-hpc')}\n"


def test_snapshots_go_by_their_cost_unless_the_flag_or_else_the_variable_gives_a_number():
    def every(*flags, **env):
        return parse([*flags, "train.py"], env).snapshot_every

    assert every() == every("--snapshot-every", "auto", TORCHPASS_SNAPSHOT_EVERY="4") == "auto"
    assert every(TORCHPASS_SNAPSHOT_EVERY="4") == every("--snapshot-every=4") == 4
    with pytest.raises(UsageError, match="Give auto, or a whole number"):
        every("--snapshot-every", "-1")


@pytest.mark.parametrize(
    "conf",
    ['"a=1,timeout=90"', "'join_timeout=90'", 'timeout="90"', "a='x y', timeout = 90,", r"\"timeout=90\""],
)
def test_quotes_in_the_rendezvous_settings_are_passed_over(conf):
    command = parse(["--rdzv-conf", conf, "t.py"], {})
    assert with_join_timeout(command, Settings(), {}).launch.join_timeout == 90
