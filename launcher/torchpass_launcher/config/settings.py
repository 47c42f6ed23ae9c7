"""The site's settings and their defaults.

A field's type decides how the file's text is read, so a new key takes one line here and one in
etc/config.yaml.
"""

from typing import Annotated, Literal

from msgspec import Struct
from msgspec.structs import asdict

from torchpass_launcher.config import units

Seconds = Annotated[float, units.parse_duration]
Bytes = Annotated[int, units.parse_size]
Share = Annotated[float, units.parse_share]
Count = Annotated[int, units.parse_count]
AbsolutePath = Annotated[str, units.parse_path]
Ports = Annotated[tuple[int, int], units.parse_ports]
Name = Annotated[str, units.parse_name]
Options = Annotated[str, units.parse_options]
Command = Annotated[tuple[str, ...], "program and arguments"]
Patterns = Annotated[tuple[str, ...], "names, with * and ? as in a shell"]
HealthAction = Literal["ignore", "log", "move", "fail"]
ColdRestart = Literal["auto", "always", "never"]
FabricChoice = Literal["auto", "always", "never"]

MINUTE = 60.0
GIB = 2**30


class SlurmSettings(Struct, frozen=True):
    poll_interval: Seconds = 10.0
    release_drained: bool = True
    maintenance_lead: Seconds = 30 * MINUTE
    comment: bool = True
    node_state_file: AbsolutePath | None = None
    node_state_max_age: Seconds = MINUTE


class SparesSettings(Struct, frozen=True):
    default: Count = 1
    max: Count | None = None
    partition: Name | None = None
    wait: Seconds = 5 * MINUTE
    on_demand: bool = False
    qos: Name | None = None
    reservation: Name | None = None
    options: Options | None = None


class HeartbeatSettings(Struct, frozen=True):
    timeout: Seconds = 10.0


class RecoverySettings(Struct, frozen=True):
    hang_timeout: Seconds | None = None
    exit_timeout: Seconds | None = 2 * MINUTE
    max_requeues: Count = 3
    live_swap: bool = True
    cold_restart: ColdRestart = "auto"
    abort_timeout: Seconds = 30.0


class SnapshotsSettings(Struct, frozen=True):
    overhead: Share = 0.01
    directory: AbsolutePath | None = None
    time_limit_lead: Seconds = 5 * MINUTE
    keep: Count = 3


class HealthCheck(Struct, frozen=True):
    name: str
    command: Command
    timeout: Seconds = 10.0


class HealthRule(Struct, frozen=True):
    name: str
    action: HealthAction | None = None
    limit: Count | None = None
    sustain: Seconds | None = None


class HealthSettings(Struct, frozen=True):
    interval: Seconds = 5.0
    checks: tuple[HealthCheck, ...] = ()
    policy: tuple[HealthRule, ...] = ()
    log_only: bool = False
    probe_timeout: Seconds = 30.0
    infiniband: AbsolutePath | None = "/sys/class/infiniband"
    ignore_devices: Patterns = ()
    min_ports: Count | None = None


class LaunchSettings(Struct, frozen=True):
    join_timeout: Seconds = 15 * MINUTE


class MoveSettings(Struct, frozen=True):
    prepare_timeout: Seconds = 30 * MINUTE
    pause_timeout: Seconds = 10 * MINUTE
    retry_interval: Seconds = MINUTE
    setup_record_limit: Bytes = GIB


class TransferSettings(Struct, frozen=True):
    interface: Name | None = None
    streams: Count = 4
    fabric: FabricChoice = "auto"
    fabric_min_size: Bytes = 256 * 2**20


class NetworkSettings(Struct, frozen=True):
    port_range: Ports | None = None


class MonitoringSettings(Struct, frozen=True):
    hook: Command | None = None
    hook_timeout: Seconds = 30.0
    metrics_directory: AbsolutePath | None = None


class Settings(Struct, frozen=True):
    slurm: SlurmSettings = SlurmSettings()
    spares: SparesSettings = SparesSettings()
    heartbeat: HeartbeatSettings = HeartbeatSettings()
    recovery: RecoverySettings = RecoverySettings()
    snapshots: SnapshotsSettings = SnapshotsSettings()
    health: HealthSettings = HealthSettings()
    launch: LaunchSettings = LaunchSettings()
    move: MoveSettings = MoveSettings()
    transfer: TransferSettings = TransferSettings()
    network: NetworkSettings = NetworkSettings()
    monitoring: MonitoringSettings = MonitoringSettings()


def flatten(settings: Settings) -> dict[str, object]:
    """Every value by its dotted key, in the order of the fields."""
    return {
        f"{section_name}.{key}": value
        for section_name, section in asdict(settings).items()
        for key, value in asdict(section).items()
    }
