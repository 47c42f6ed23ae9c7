import json

import pytest

from support.paths import RECORDINGS
from torchpass_launcher.scheduler.hostlist import compress, expand, expand_counts

RECORDED = json.loads((RECORDINGS / "slurm_hostlists.json").read_text())["hostlists"]


@pytest.mark.parametrize("text", RECORDED)
def test_expands_as_scontrol_did(text):
    assert expand(text) == RECORDED[text]


def test_a_suffix_follows_every_number():
    assert expand("n[1-2]-ib,r[1-2]n[3].x") == ["n1-ib", "n2-ib", "r1n3.x", "r2n3.x"]


def test_an_empty_list_has_no_hosts():
    assert expand("") == []


@pytest.mark.parametrize(
    "text",
    ["n[1-2", "n1]", "n[[1]]", "n[]", "n[3-1]", "n[a-b]", "n[1,]", f"n[0-{10**30}]", "a[0-9999]b[0-9999]"],
)
def test_a_malformed_list_is_refused(text):
    with pytest.raises(ValueError):
        expand(text)


def test_counts_repeat():
    assert expand_counts("4(x2),1,2(x1)") == [4, 4, 1, 2]


@pytest.mark.parametrize("text", ["", "4(x0)", "4x2", "4,"])
def test_malformed_counts_are_refused(text):
    with pytest.raises(ValueError):
        expand_counts(text)


@pytest.mark.parametrize("text", RECORDED)
def test_a_compressed_list_expands_to_the_same_hosts(text):
    assert expand(compress(RECORDED[text])) == RECORDED[text]


@pytest.mark.parametrize("text", ["n1", "n[1-3,7]", "gpu[008-011],login,r2n[9-10]"])
def test_a_list_is_compressed_as_slurm_writes_it(text):
    assert compress(expand(text)) == text
