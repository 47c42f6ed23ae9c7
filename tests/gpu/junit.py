"""Reads a case's outcome from the JUnit file that pytest has written."""

import json
import re
from xml.etree import ElementTree

from gpu.result_file import FAILED, NOT_RUN, PASSED

_LONGEST_REASON = 300


def read_report(path):
    """The outcome, and the details that the test has recorded."""
    tests = list(ElementTree.parse(path).iter("testcase")) if path.exists() else []
    if not tests:
        return FAILED, {"reason": "pytest has reported no test"}
    properties = (each for test in tests for each in test.iter("property"))
    details = {each.get("name"): json.loads(each.get("value")) for each in properties}
    if failures := [each for test in tests for each in test if each.tag in ("failure", "error")]:
        return FAILED, details | {"reason": _reason(failures[0])}
    skips = [test.find("skipped") for test in tests]
    if all(each is not None for each in skips):
        return NOT_RUN, {"reason": _reason(skips[0])}
    return PASSED, details


def _reason(element):
    """The first line, without the folders of its paths, which may name the user."""
    line = element.get("message", "").strip().partition("\n")[0]
    return re.sub(r"(?<![\w.])(/[^/\s]+)+/", "", line)[:_LONGEST_REASON]
