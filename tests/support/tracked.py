"""Reads what the trackers have stored under a folder: for each run, the points of each metric in order."""

import json
import re
import sqlite3
from collections import defaultdict
from contextlib import closing

from torchpass_hpc.trackers.wandb_records import read_run_file

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_TRACKING_URI": "file:mlruns",
}
_TIMED = re.compile(r"^_|runtime|per_second")


def tensorboard_runs(directory):
    """One for each event file, but for what a resumed job has set aside in its state directory."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    set_aside = set(directory.glob(".torchpass/**/undone/**/*"))
    for path in set(directory.rglob("events.out.tfevents.*")) - set_aside:
        events = LegacyEventFileLoader(str(path)).Load()
        yield _run(
            (each.tag, event.step, each.simple_value) for event in events for each in event.summary.value
        )


def wandb_runs(directory):
    """One for each `.wandb` file."""
    for path in directory.rglob("run-*.wandb"):
        from wandb.proto.wandb_internal_pb2 import Record

        with open(path, "rb") as file:
            rows = [Record.FromString(record).history for record in read_run_file(file)]
        yield _run(
            (item.key or ".".join(item.nested_key), row.step.num, json.loads(item.value_json))
            for row in rows
            for item in row.item
        )


def mlflow_runs(directory):
    for path in directory.glob("mlflow.db"):
        with closing(sqlite3.connect(path)) as database:
            for run, status in database.execute("select run_uuid, status from runs").fetchall():
                query = "select key, step, value from metrics where run_uuid = ? order by timestamp, rowid"
                yield _run(database.execute(query, (run,))) | {"status": status}
    for path in directory.glob("mlruns/*/*/meta.yaml"):
        if (metrics := path.parent / "metrics").is_dir():
            files = (each for each in metrics.rglob("*") if each.is_file())
            lines = ((file, line.split()) for file in files for line in file.read_text().splitlines())
            run = _run((str(file.relative_to(metrics)), int(line[2]), line[1]) for file, line in lines)
            yield run | {"status": re.search(r"status: (\d)", path.read_text())[1]}


def mlflow_models(directory):
    """The names of each one's files."""
    return sorted(
        sorted(each.name for each in path.rglob("*")) for path in directory.glob("mlruns/*/models/*")
    )


def tracked(directory):
    readers = {"tensorboard": tensorboard_runs, "wandb": wandb_runs, "mlflow": mlflow_runs}
    return {name: sorted(read(directory), key=repr) for name, read in readers.items()}


def _run(points):
    run = defaultdict(list)
    for name, step, value in points:
        run[name].append((step, None if _TIMED.search(name) else value))
    return dict(sorted(run.items()))
