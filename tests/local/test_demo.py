"""The demo cleans up. test_wheel.py runs it in full, and test_verify.py tests how it judges."""

import signal
import subprocess
import sys


def test_ctrl_c_leaves_no_process_and_no_file(launch, tmp_path):
    demo = launch("torchpass", "demo")
    demo.wait_for(lambda: list(tmp_path.glob("torchpass-demo-*/losses-0.txt")), "the first step")
    processes = demo.descendants()
    demo.process.send_signal(signal.SIGINT)
    assert demo.wait() == 130
    assert processes and [process for process in processes if process.is_running()] == []
    assert list(tmp_path.glob("torchpass-demo-*")) == []
    assert demo.stderr == ""


def test_other_subcommands_do_not_pay_for_it():
    code = "import sys, torchpass_launcher.cli.main; print(sorted({'rich', 'torch'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
