"""`torchpass doctor`: whether this site, and a batch script, are ready."""

import argparse
import os
import shlex
import sys
from typing import TYPE_CHECKING

import msgspec

from torchpass_launcher.cli.common import Subparsers, print_json
from torchpass_launcher.errors import FINISHED, UsageError

if TYPE_CHECKING:
    from torchpass_launcher.doctor.findings import Finding

_NOT_READY = 1
_JSON_VERSION = 1


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check that this site, and a batch script, are ready",
        description="In an allocation it also checks every node, and the network between them. "
        "The script is read and never run. Exits 1 if there is an error.",
    )
    parser.set_defaults(handler=_doctor)
    add = parser.add_argument
    add("script", nargs="?", metavar="BATCH_SCRIPT")
    for flag, meaning in [
        ("--sbatch-args", "what you give sbatch on its command line"),
        ("--srun-args", "added to the srun that checks the nodes, to name a container"),
    ]:
        add(flag, type=shlex.split, default=[], metavar='"..."', help=f'{meaning}; write {flag}="..."')
    add("--state-dir", metavar="DIR", help="default: the script's, or .torchpass")
    add("--site-config", metavar="FILE", help="default: the script's, or $TORCHPASS_CONFIG")
    add("--fix", action="store_true", help="print the converted script as a diff, and change no file")
    add("--strict", action="store_true", help="exit 1 for a warning too")
    add("--json", action="store_true", help="print JSON")
    add("--as-task", action="store_true", help=argparse.SUPPRESS)


def _doctor(args: argparse.Namespace) -> int:
    # Imported late, so that other commands do not wait for these.
    from torchpass_launcher.doctor.checks import Checks
    from torchpass_launcher.doctor.findings import Display
    from torchpass_launcher.doctor.network import task
    from torchpass_launcher.doctor.script.checks import Script

    if args.as_task:
        return task.main()
    if args.fix:
        return _fix(args)
    script = None if args.script is None else Script(args.script, os.environ, args.sbatch_args)
    checks = Checks(script, args.site_config, args.state_dir, args.srun_args)
    display, sections = None if args.json else Display(), {}
    for name, found in checks.sections():
        sections[name] = found
        if display:
            display.section(name, found)
    findings = [finding for found in sections.values() for finding in found]
    is_ready = _is_ready(findings, args.strict)
    if display:
        display.verdict(findings, is_ready)
    else:
        listed = [
            {"section": name, **msgspec.structs.asdict(each)} for name in sections for each in sections[name]
        ]
        answer = {"version": _JSON_VERSION, "ready": is_ready, "findings": listed, "rates": checks.rates}
        print_json(answer, indent=2)
    return FINISHED if is_ready else _NOT_READY


def _fix(args: argparse.Namespace) -> int:
    """The diff alone goes to the standard output. The findings are of the script as it would then be."""
    from torchpass_launcher.doctor.checks import Checks
    from torchpass_launcher.doctor.findings import Display
    from torchpass_launcher.doctor.script.checks import Script

    if args.script is None:
        raise UsageError("--fix needs a batch script. Use: torchpass doctor BATCH_SCRIPT --fix.")
    script = Script(args.script, os.environ, args.sbatch_args)
    diff, findings = Checks(script, args.site_config, args.state_dir, args.srun_args).fix(script)
    is_ready = _is_ready(findings, args.strict)
    if args.json:
        listed = [{"section": "script", **msgspec.structs.asdict(each)} for each in findings]
        print_json({"version": _JSON_VERSION, "ready": is_ready, "findings": listed, "diff": diff}, indent=2)
    else:
        sys.stdout.buffer.write(diff.encode(errors="surrogateescape"))
        sys.stdout.flush()
        display = Display(stderr=True)
        display.section("fixed" if diff else "unchanged", findings)
        display.verdict(findings, is_ready)
    return FINISHED if is_ready else _NOT_READY


def _is_ready(findings: "list[Finding]", is_strict: bool) -> bool:
    failing = ("error", "warning") if is_strict else ("error",)
    return not any(finding.level in failing for finding in findings)
