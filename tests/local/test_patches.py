"""docs/patches.md lists what a real worker has patched, no more and no less."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

from support.training import SCRIPTS

PAGE = Path(__file__).parents[2] / "docs" / "patches.md"


def without_braces(pattern):
    head, choices, tail = re.split("[{}]", pattern) if "{" in pattern else (pattern, "", "")
    return [head + choice + tail for choice in choices.split(",")]


def test_the_list_of_patches_is_whole_and_true(launch):
    table = PAGE.read_text().partition("## In every worker")[2].partition("\n## ")[0]
    cells = " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    listed = [name for pattern in re.findall("`(.*?)`", cells) for name in without_braces(pattern)]

    job = launch("torchpass-run", "--standalone", "--transparent", SCRIPTS / "patched.py")
    assert job.wait() == 0, job.stderr
    found = json.loads(job.stdout.partition("patched ")[2])

    assert [name for name in found if not any(fnmatchcase(name, each) for each in listed)] == []
    assert [each for each in listed if not any(fnmatchcase(name, each) for name in found)] == []
