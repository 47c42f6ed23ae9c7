"""What torchrun's rendezvous flags say about where the job meets."""

from collections.abc import Mapping

from msgspec.structs import replace

from torchpass_launcher.config.command_line import CommandLine
from torchpass_launcher.config.settings import Settings
from torchpass_launcher.errors import UsageError

_DEFAULT_PORTS = {"static": 29500, "c10d": 29400}


def endpoint(command: CommandLine) -> tuple[str, int]:
    port = _DEFAULT_PORTS.get(command.rdzv_backend, 0)
    text = command.rdzv_endpoint.strip()
    if not text:
        return command.master_addr or "127.0.0.1", command.master_port or port
    host, colon, given = text.rpartition(":")
    if not colon or text.endswith("]"):
        return text.strip("[]"), port
    if not (host and given.isdecimal() and int(given) < 2**16):
        raise UsageError(f"--rdzv-endpoint is {text!r}. Give HOST or HOST:PORT.")
    return host.strip("[]"), int(given)


def static_master(command: CommandLine) -> tuple[str, int] | None:
    """The address and port that torchrun would give its workers, where the user has fixed them."""
    is_fixed = command.rdzv_endpoint or command.master_port is not None or command.master_addr
    return (
        endpoint(command)
        if is_fixed and command.rdzv_backend == "static" and not command.standalone
        else None
    )


def join_timeout(command: CommandLine) -> float | None:
    """From --rdzv-conf, under either name that torchrun's backends have for it."""
    pairs = dict(pair.strip().partition("=")[::2] for pair in command.rdzv_conf.split(",") if pair.strip())
    text = pairs.get("join_timeout") or pairs.get("timeout")
    if text is None:
        return None
    if not text.strip().isdecimal():
        raise UsageError(f"--rdzv-conf has a timeout of {text!r}. Give whole seconds.")
    return float(text)


def with_join_timeout(command: CommandLine, settings: Settings, locks: Mapping[str, str]) -> Settings:
    """--rdzv-conf is the one flag that overrides a setting."""
    timeout = join_timeout(command)
    if not timeout or timeout == settings.launch.join_timeout:
        return settings
    if lock := locks.get("launch.join_timeout"):
        raise UsageError(
            f"--rdzv-conf sets launch.join_timeout, which is locked by {lock}. Take the timeout out of it."
        )
    return replace(settings, launch=replace(settings.launch, join_timeout=timeout))
