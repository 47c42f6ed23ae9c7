"""A node's log lines."""

import logging
import os
import re

from torchpass_launcher.console import Console


def test_each_line_goes_where_its_level_says_and_never_to_the_root_logger(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    with open(tmp_path / "terminal", "wb") as terminal:
        console = Console(tmp_path / "log", terminal.fileno(), mute=lambda: None)
        console.say("100%s\x1b")
        console.say("a detail", "quiet")
        console.say("a problem", "warning")
        console.pass_on("a\nreport")
        console.pass_on("stacks", "quiet")
        console.flush()
        console.log_only()
        console.say("the end", "error")
        console.flush()

    first, warning = "torchpass: 100%s\\x1b\n", "torchpass: warning: a problem\n"
    assert (tmp_path / "terminal").read_text() == f"{first}{warning}a\nreport\n"
    log = re.sub(rf"\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d \[{os.getpid()}] ", "@", (tmp_path / "log").read_text())
    assert log == f"@{first}@torchpass: a detail\n@{warning}a\nreport\nstacks\n@torchpass: error: the end\n"
    assert not caplog.records
