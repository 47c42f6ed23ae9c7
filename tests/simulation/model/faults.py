"""What can be done to a job. Scenario files and seeded schedules both call these by name."""

import signal
from collections.abc import Callable
from dataclasses import dataclass

from simulation.model.worker import ACTIVE
from torchpass_hpc.wire import messages as m
from torchpass_launcher.coordinator import events as e
from torchpass_launcher.protocol import messages as p
from torchpass_launcher.protocol.scheduler import NodeFlag


@dataclass
class Tripwire:
    count: int
    kind: str
    call: Callable[[], None]


class Faults:
    def __init__(self, world):
        self._world = world

    def inflict(self, kind, *arguments):
        victims = {"crash": len(arguments), "partition": len(arguments) - 1}.get(kind, 1)
        self._world.faults += [kind] * victims
        self._world.transcript.add("", " ".join(map(str, (kind, *arguments))))
        getattr(self, kind)(*arguments)

    def kill(self, node, index=0):
        if worker := self._worker(node, index):
            worker.exit(-signal.SIGKILL)

    def kill_in_optimizer(self, node, index=0):
        """At its next one, when its peers have their gradients and go on."""
        if worker := self._worker(node, index):
            worker.dies_in = "optimizer"

    def kill_donor(self, node, index=0):
        """When it is next asked for its weights."""
        if worker := self._worker(node, index):
            worker.dies_in = "donation"

    def kill_sender(self, node, index=0):
        """When it next sends state over the fabric."""
        if worker := self._worker(node, index):
            worker.dies_in = "transfer"

    def device_error(self, node, index=0):
        if (worker := self._worker(node, index)) and worker.phase in ACTIVE:
            worker.fail("device")

    def mismatch(self, node, index=0):
        if (worker := self._worker(node, index)) and worker.phase in ACTIVE:
            worker.fail("mismatch")

    def run_handler(self, node):
        """The script's handler of a signal sets a flag there."""
        if worker := self._worker(node, 0):
            worker.supervisor.update(pin=(0, worker.step))

    def reset_flag(self, node):
        self._world.agents[node].supervisor.update(pin=None)

    def fail_script(self, node, index=0):
        if worker := self._worker(node, index):
            worker.exit(1)

    def curse(self, rank, step, node=""):
        """The rank dies whenever it comes to that step: on one node, or on all."""
        self._world.curses.append((rank, step, node))

    def refuse(self, node, times=1):
        self._world.agents[node].supervisor.refusals += times

    def crash(self, *nodes):
        for node in nodes:
            self._world.network.down.add(node)
            self._world.agents[node].exit()

    def kill_agent(self, node):
        self._world.agents[node].exit()

    def partition(self, seconds, *nodes):
        network = self._world.network
        network.split_off(nodes, len(self._world.faults))
        self._world.after(seconds, network.heal, nodes)

    flap = partition

    def delay(self, seconds, node):
        self._world.network.slow_until[node] = self._world.now + seconds

    def echo(self, node):
        """Its latest replies arrive once more. Where an attempt asks twice, it relies on TCP."""
        agent = self._world.agents[node]
        for reply in list(agent.replies):
            if reply.attempt < agent.supervisor.agent_status.attempt or not isinstance(
                reply, (p.Fetched, m.Connected)
            ):
                agent.report(reply)

    def drain(self, node):
        self._world.scheduler.flags[node] = NodeFlag("drain", "fan swap")

    def reboot(self, when, *nodes):
        """`when` is "asap" or "idle"."""
        self._world.scheduler.flags |= dict.fromkeys(nodes, NodeFlag("reboot", "kernel", when == "idle"))

    def reserve(self, seconds, *nodes):
        self._world.scheduler.reservations |= dict.fromkeys(nodes, self._world.now + seconds)

    def sicken(self, node, signal="ecc_corrected"):
        """With the action that the policy gives that signal."""
        self._world.agents[node].watcher.find(signal)

    def heal(self, node):
        self._world.agents[node].watcher.clear()

    def corrupt(self, node, steps=0):
        """An uncorrected error, which is noticed that many snapshots later."""
        self._world.agents[node].watcher.corrupt(steps)

    def equip(self, node, model="H100", domain="", spare_gpus=0):
        self._world.agents[node].watcher.equip(model, domain, spare_gpus)

    def report_pace(self, node, milliseconds):
        self._world.agents[node].report(m.ComputeTime(milliseconds / 1000))

    def migrate(self, node, to=None):
        if role := self._world.role:
            role.tickets.add(ticket := len(self._world.faults))
            role.handle(e.Requested(ticket, p.Migrate(node, to)))

    def snapshot(self, requeue=0):
        if role := self._world.role:
            role.tickets.add(ticket := len(self._world.faults))
            role.handle(e.StoreRequested(ticket, p.StoreSnapshot(bool(requeue))))

    def terminate(self, node):
        self._world.agents[node].take_signal(signal.SIGTERM)

    def cancel(self):
        for node in self._world.spec.nodes:
            self.terminate(node)

    def warn(self):
        for agent in self._world.agents.values():
            agent.take_signal(signal.SIGUSR1)

    def slurmctld_down(self, seconds):
        self._world.scheduler.down_until = self._world.now + seconds

    def _worker(self, node, index):
        running = self._world.agents[node].supervisor.running()
        return running[index % len(running)] if running else None
