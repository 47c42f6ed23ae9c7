"""A real Slurm cluster for one test. `minislurm`, beside this file, builds the hosts."""

import functools
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from support.waiting import wait_until

MINISLURM = Path(__file__).resolve().with_name("minislurm")
CHECKOUT = MINISLURM.parents[2]
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter", "setpriv")
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY"}


@functools.cache
def why_unavailable():
    """What keeps this machine from running a cluster, or None."""
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=SYSTEM_PATH)]:
        return (
            f"cluster tests need {', '.join(missing)}: "
            "apt-get install slurmctld slurmd slurm-client munge iproute2, and run them as root"
        )
    if os.geteuid() != 0:
        return "cluster tests need root, to give each Slurm node its own namespaces"
    probe = subprocess.run(
        ["unshare", "--net", "--mount", "--pid", "--fork", "true"],
        env={"PATH": SYSTEM_PATH},
        capture_output=True,
        text=True,
    )
    if probe.returncode:
        return f"cluster tests need namespaces; a container must be privileged ({probe.stderr.strip()})"
    return None


def why_no_accounting():
    """What keeps a cluster from running slurmdbd, or None."""
    if missing := [name for name in ("slurmdbd", "mariadbd") if not shutil.which(name, path=SYSTEM_PATH)]:
        return f"accounting needs {' and '.join(missing)}: apt-get install slurmdbd mariadb-server"
    return None


@dataclass(frozen=True)
class Process:
    pid: int  # as the process sees itself, so not unique across nodes
    outer_pid: int  # as the test sees it
    parent_pid: int  # comparable with `pid`; 0 if the parent is outside the node
    cmdline: tuple[str, ...]

    def kill(self, signal_number):
        os.kill(self.outer_pid, signal_number)


class Cluster:
    """The controller `ctl` and nodes `n1`..`nN`, each with 4 CPUs and 2 fake GPUs.

    Commands start in `home` with a clean environment. All hosts share `home`; /dev/shm is a host's own.
    `conf` adds lines to slurm.conf, and `expose` names more directories that `trainer` must reach.
    `files` holds, by name, the text of more files to put beside slurm.conf.
    With `accounting` there is a slurmdbd, and `trainer` can submit only after `grant`.
    """

    def __init__(self, directory, nodes=5, conf="", expose=(), files=None, accounting=False):
        self.directory = Path(directory).resolve()
        self.home = self.directory / "home"
        self.nodes = [f"n{number}" for number in range(1, nodes + 1)]
        self.path = f"{Path(sys.executable).parent}:{SYSTEM_PATH}"
        self.variables = {}
        """For every command."""
        self._conf = conf
        self._files = files or {}
        self._accounting = accounting
        self._exposed = [CHECKOUT, Path(sys.prefix), Path(sys.base_prefix), *map(Path, expose)]
        self._script_numbers = itertools.count(1)
        self._lifeline = ()

    def __enter__(self):
        try:
            self.start()
        except BaseException as error:
            self.stop()
            if isinstance(error, AssertionError):
                raise AssertionError(f"{error}\n{self.logs()}") from None
            raise
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        # The hosts watch this pipe, so they stop even if the test process is killed outright.
        self._lifeline = os.pipe()
        # Link targets go first: a link leads nowhere until its target is exposed.
        exposed = dict.fromkeys([*sorted(path.resolve() for path in self._exposed), *self._exposed])
        with tempfile.TemporaryDirectory() as files:
            for name, text in self._files.items():
                Path(files, name).write_text(text)
            self._control(
                "up",
                len(self.nodes),
                MINISLURM_CONF=self._conf,
                MINISLURM_FILES=files,
                MINISLURM_DBD="yes" if self._accounting else "",
                MINISLURM_EXPOSE="\n".join(map(str, exposed)),
            )
        probe = self.run(["python", "-c", "import torchpass_launcher"], check=False)
        assert probe.returncode == 0, (
            f"the user trainer cannot run the package. Are its files readable by all?\n{probe.stderr}"
        )

    def stop(self):
        if not self._lifeline:
            return
        try:
            self._control("down")
        finally:
            for descriptor in self._lifeline:
                os.close(descriptor)
            self._lifeline = ()

    def run(self, command, *, user="trainer", node="ctl", env=None, check=True, timeout=120):
        """Run a shell line or an argument list to its end. Returns the `CompletedProcess`, as text."""
        __tracebackhide__ = True
        arguments = ["bash", "-c", command] if isinstance(command, str) else list(map(str, command))
        variables = {"PATH": self.path, **self.variables, **(env or {})}
        assignments = [f"{name}={value}" for name, value in variables.items()]
        result = self._minislurm(["exec", node, user, *assignments, *arguments], timeout)
        assert not check or result.returncode == 0, (
            f"{shlex.join(arguments)} exited {result.returncode}\n{result.stdout}{result.stderr}"
        )
        return result

    def shell(self):
        """The admin's, on this process's own input and output."""
        variables = [f"PATH={self.path}", f"TERM={os.environ.get('TERM', 'dumb')}", r"PS1=\h:\W# "]
        command = ["bash", MINISLURM, "exec", "ctl", "root", *variables, "bash", "--norc"]
        subprocess.run(command, env=self._environment())

    def write(self, name, text, *, executable=False):
        """Put a file that `trainer` owns into `home`, and return its path."""
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if executable else 0o644)
        owner = self.home.stat()
        for entry in (path, *path.parents):
            if self.home in entry.parents:
                os.chown(entry, owner.st_uid, owner.st_gid)
        return path

    def sbatch(self, script, *options, env=None, script_args=()):
        """Submit a `Path` unedited, or a script's text, in which the #! line is optional."""
        if isinstance(script, str):
            text = script if script.startswith("#!") else f"#!/bin/bash\n{script}\n"
            script = self.write(f"batch-{next(self._script_numbers)}.sh", text)
        submitted = self.run(["sbatch", "--parsable", *options, script, *script_args], env=env)
        return Job(self, submitted.stdout.strip())

    def salloc(self, script, *options, env=None):
        """Run a script's text on the login host, inside an allocation, without waiting for its end."""
        output = self.write(f"salloc-{next(self._script_numbers)}.out", "")
        command = shlex.join(["setsid", "--fork", "salloc", *options, "bash", "-c", script])
        self.run(f"{command} >>{output.name} 2>&1", env=env)
        granted = wait_until(lambda: re.search(r"allocation (\d+)\n", output.read_text()), "an allocation")
        return Job(self, granted[1], output)

    def scontrol(self, *arguments):
        """Run scontrol as the admin, and return its output."""
        return self.run(["scontrol", *arguments], user="root").stdout

    def grant(self, accounts, qos):
        """Let `trainer` use these. The first of each list is its default."""
        for command in [
            f"add qos {','.join(qos)}",
            f"add account {','.join(accounts)}",
            f"add user trainer account={','.join(accounts)} defaultaccount={accounts[0]} "
            f"qos={','.join(qos)} defaultqos={qos[0]}",
        ]:
            self.run(f"sacctmgr --immediate {command}", user="root")
        trial = f"sbatch --test-only --account={accounts[-1]} --qos={qos[-1]} --wrap=true"
        wait_until(lambda: self.run(trial, check=False).returncode == 0, "slurmctld to learn of the user")

    def drain(self, node, reason="test"):
        self.scontrol("update", f"nodename={node}", "state=drain", f"reason={reason}")

    def resume(self, node):
        self.scontrol("update", f"nodename={node}", "state=resume")

    def node_state(self, node):
        """The base state and the flags, such as {"idle", "drain"}."""
        state = self.run(["sinfo", "-h", "-N", "-n", node, "-O", "StateComplete:"]).stdout.split()[0]
        return set(state.split("+"))

    def crash(self, node):
        self._control("crash", node)

    def revive(self, node):
        """Boot a crashed node. Slurm may still hold it DOWN until `resume`."""
        self._control("revive", node)

    def cut(self, node):
        self._control("cut", node)

    def heal(self, node):
        self._control("heal", node)

    @contextmanager
    def controller_down(self):
        """slurmctld does not run inside this block, so nothing in it may ask Slurm."""
        self.scontrol("shutdown", "slurmctld")
        wait_until(lambda: not self._has_controller(), "slurmctld to exit")
        yield
        self.run("slurmctld -i >/dev/null 2>&1", user="root")
        wait_until(lambda: self.run(["squeue"], check=False).returncode == 0, "slurmctld to answer")

    def add_network(self, interface):
        """Join the nodes by a second network, which no name leads to."""
        for node in self.nodes:
            self._control("wire", node, interface)

    def bytes_received(self, node, interface):
        shown = self.run(["ip", "-json", "-statistics", "link", "show", interface], node=node).stdout
        return json.loads(shown)[0]["stats64"]["rx"]["bytes"]

    def forget_names(self):
        """Leave each node with its own name alone, on a loopback address as Debian has it."""
        for node in self.nodes:
            hosts = f"127.0.0.1 localhost\n127.0.1.1 {node}"
            self.run(
                f"echo '{hosts}' >/run/hosts && mount --bind /run/hosts /etc/hosts", user="root", node=node
            )

    def write_system_config(self, text):
        """Give every host this /etc/torchpass/config.yaml, once. The machine's own /etc stays as it is."""
        etc = self.directory / "etc"  # It has the hosts' own passwd and hosts too.
        (etc / "torchpass").mkdir()
        (etc / "torchpass/config.yaml").write_text(text)
        for host in ["ctl", *self.nodes]:
            self.run(
                ["mount", "-t", "overlay", "-o", f"lowerdir={etc}:/etc", "site", "/etc"],
                user="root",
                node=host,
            )

    def processes(self, node):
        """The live processes that `trainer` has on `node`; none if the node has crashed."""
        init = (self.directory / "pid" / node).read_text().split()[0]
        try:
            namespace = os.readlink(f"/proc/{init}/ns/pid")
        except FileNotFoundError:
            return []
        trainer = self.home.stat().st_uid
        inner_pids, owned = {}, []
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if os.readlink(f"/proc/{pid}/ns/pid") == namespace:
                    process = psutil.Process(pid)
                    inner_pids[pid] = _inner_pid(pid)
                    if process.uids().real == trainer and process.status() != psutil.STATUS_ZOMBIE:
                        owned.append((pid, process.ppid(), tuple(process.cmdline())))
        return [Process(inner_pids[pid], pid, inner_pids.get(parent, 0), line) for pid, parent, line in owned]

    def process(self, node, pid):
        """By the pid that it knows itself by. None if it has gone."""
        return next((process for process in self.processes(node) if process.pid == pid), None)

    def logs(self):
        """The end of every log: Slurm's, then the jobs' output and records."""
        sections = [_tail(path, 25) for path in sorted(self.directory.glob("log/slurm*.log"))]
        sections += [_tail(path, 8) for path in sorted(self.directory.glob("log/n*.log"))]
        sections += [_tail(path, 8) for path in sorted(self.directory.glob("log/*.boot"))]
        for pattern in ("*.out", "*.err", ".torchpass/*/**/*.log", ".torchpass/*/events.jsonl"):
            sections += [_tail(path, 100) for path in sorted(self.home.glob(pattern))]
        return "".join(sections)

    def _has_controller(self):
        return self.run("grep -qsx slurmctld /proc/[0-9]*/comm", user="root", check=False).returncode == 0

    def _control(self, *arguments, **settings):
        lifeline = self._lifeline[0]
        result = self._minislurm(arguments, 200, [lifeline], MINISLURM_LIFELINE=str(lifeline), **settings)
        assert result.returncode == 0, f"minislurm {arguments[0]} failed: {result.stderr}"

    def _environment(self):
        return {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8", "MINISLURM_DIR": str(self.directory)}

    def _minislurm(self, arguments, timeout, descriptors=(), **settings):
        return subprocess.run(
            ["bash", MINISLURM, *map(str, arguments)],
            env=self._environment() | settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            pass_fds=descriptors,
        )


class Job:
    def __init__(self, cluster, job_id, output_path=None):
        self.cluster = cluster
        self.id = job_id
        self.output_path = output_path or Path(self.field("StdOut"))
        self.state_dir = cluster.home / ".torchpass" / job_id

    def field(self, name):
        """One value from `scontrol show job`, up to its first space."""
        return re.search(rf"(?<!\S){name}=(\S*)", self.cluster.scontrol("show", "job", self.id))[1]

    def state(self):
        return self.field("JobState")

    def exit_code(self):
        """The batch script's status as a shell gives it: 128 + N after signal N."""
        status, signal_number = map(int, self.field("ExitCode").split(":"))
        return 128 + signal_number if signal_number else status

    def nodes(self):
        """The nodes that the job holds now, in Slurm's order."""
        hostlist = self.field("NodeList")
        if hostlist in ("", "(null)"):
            return []
        return self.cluster.scontrol("show", "hostnames", hostlist).split()

    def output(self):
        return self.output_path.read_text(errors="replace") if self.output_path.exists() else ""

    def wait(self, timeout=240):
        """Wait for the job to end, and return its final state."""
        __tracebackhide__ = True
        return wait_until(self._final_state, f"job {self.id} to end", timeout, interval=0.25)

    def wait_for(self, predicate, what, timeout=120):
        """`wait_until`, but it fails at once if the job ends first."""
        __tracebackhide__ = True

        def check():
            # In this order, so that what a job does last still counts.
            ended = self._final_state()
            value = predicate()
            assert value or not ended, f"job {self.id} ended {ended} while waiting for {what}"
            return value

        return wait_until(check, what, timeout, interval=0.2)

    def wait_for_output(self, text, timeout=120):
        __tracebackhide__ = True
        self.wait_for(lambda: text in self.output(), f"{text!r} in the output", timeout)

    def cancel(self, *options):
        self.cluster.run(["scancel", *options, self.id])

    def _final_state(self):
        state = self.state()
        return state if state in ENDED else None


def _inner_pid(outer_pid):
    status = Path(f"/proc/{outer_pid}/status").read_text(errors="replace")
    return int(re.search(r"^NSpid:.*\s(\d+)$", status, re.MULTILINE)[1])


def _tail(path, count):
    lines = path.read_text(errors="replace").splitlines()[-count:]
    return "\n".join([f"==> {path} <==", *lines, ""]) if lines else ""
