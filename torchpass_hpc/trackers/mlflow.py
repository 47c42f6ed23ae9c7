"""MLflow. A new process gets the job's runs, and what the store has already is not logged again."""

import functools
import importlib
import time
from collections import deque
from collections.abc import Callable
from operator import itemgetter
from types import ModuleType
from typing import Any

from torchpass_hpc.setup import process
from torchpass_hpc.trackers import mlflow_stores
from torchpass_hpc.trackers.base import Tracker, TrackerContext

_WRITES = (
    *("log_param", "set_tag", "delete_tag", "update_run", "log_inputs", "set_terminated"),
    *("log_artifact", "log_artifacts", "_record_logged_model"),
)
Series = tuple[str, str]
"""A run's id, and the name of a metric or a model."""


class MLflow(Tracker):
    """Acts on the client behind `mlflow.log_metric`, `MlflowClient` and the frameworks' loggers."""

    def __init__(self, place: TrackerContext, module: ModuleType) -> None:
        super().__init__(place)
        self._client = client = module.TrackingServiceClient
        self._done = functools.partial(module.RunOperations, [])
        self._latest: dict[Series, tuple[int, int]] = {}
        """The time stamp of the latest point of each, and how many points have that one."""
        self._logged: dict[Series, dict[int, deque[int]]] | None = None
        """After a restore: by step, the time stamps of the store's points from after the snapshot."""
        self._active: list[str] = []
        self._restored_at = 0
        self._is_own_run_kept = False
        self._created: set[str] = set()
        """The runs that this process has really begun."""
        self._models: dict[Series, int] = {}
        """How many models of each name the job has logged to each run, counting the run's older ones."""
        self._with_points: set[str] = set()
        """The ids of the models that a repeated step has been given, and that have their points already."""
        mlflow_stores.install()
        self._replace("create_run", self._create_run)
        self._replace("create_experiment", self._create_experiment)
        self._replace("log_metric", self._log_metric)
        self._replace("log_batch", self._log_batch)
        if hasattr(client, "create_logged_model"):
            self._replace("create_logged_model", self._create_logged_model)
            self._replace("log_outputs", self._log_outputs)
        for name in _WRITES:
            if hasattr(client, name):
                self._replace(name, self._unless_taking_over)

    def capture(self) -> dict[str, Any] | None:
        active = [run.info.run_id for run in _stack()]
        if not (active or self._context.identities or self._latest):
            return None
        # A replay may not have come to a series yet whose points the store has already.
        now = time.time_ns() // 10**6 if self._logged is None else max(self._restored_at, 1)
        return {"active": active, "latest": dict(self._latest), "models": dict(self._models), "at": now}

    def restore(self, saved: dict[str, Any] | None) -> None:
        self._logged = {}
        self._latest = dict(saved["latest"]) if saved else {}
        self._models = dict(saved["models"]) if saved else {}
        self._active, self._restored_at = (saved["active"], saved["at"]) if saved else ([], 0)
        # A job that resumes another may have been given a store or a run of its own.
        self._is_own_run_kept = self._context.is_taking_over
        if not self._context.is_taking_over:
            self.take_over()

    def take_over(self) -> None:
        """Makes the runs active that were, though the script may have begun them as it trained."""
        fluent, stack = importlib.import_module("mlflow.tracking.fluent"), _stack()
        own = {run.info.run_id: run for run in stack}
        if self._is_own_run_kept and not (self._restored_at and self._created.isdisjoint(own)):
            return
        stack[:] = [own.get(each) or fluent.ActiveRun(fluent.get_run(each)) for each in self._active]

    def _replace(self, name: str, act: Callable[..., Any]) -> None:
        stock = getattr(self._client, name)

        @functools.wraps(stock)
        def method(client: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._context.is_own_process():
                return stock(client, *args, **kwargs)
            return act(stock, client, *args, **kwargs)

        setattr(self._client, name, method)

    def _create_run(self, stock: Callable[..., Any], client: Any, *args: Any, **kwargs: Any) -> Any:
        key, identity = self._context.next_run("mlflow")
        name = kwargs.get("run_name") or next(iter(args[3:]), None)
        is_known = identity and identity["store"] == client.tracking_uri
        if is_known and not process.is_given_anew(name, identity["name"]):
            run = client.get_run(identity["id"])
        else:
            run = stock(client, *args, **kwargs)
            self._created.add(run.info.run_id)
        self._context.remember(key, {"id": run.info.run_id, "store": client.tracking_uri, "name": name})
        return run

    def _create_experiment(
        self, stock: Callable[..., Any], client: Any, name: str, *args: Any, **kwargs: Any
    ) -> Any:
        if self._context.is_taking_over and (found := client.get_experiment_by_name(name)):
            return found.experiment_id
        return stock(client, name, *args, **kwargs)

    def _create_logged_model(
        self,
        stock: Callable[..., Any],
        client: Any,
        experiment_id: str,
        name: str | None = None,
        source_run_id: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """A repeated step gets the model that it has begun before, and writes its files again."""
        if source_run_id:
            series = source_run_id, name or ""
            stored = _models_of(client, experiment_id, series)
            if self._is_repeat(source_run_id) and stored:
                return stored[0]
            restored_at = float("inf") if self._logged is None else self._restored_at
            number = self._models.get(series, sum(each.creation_timestamp < restored_at for each in stored))
            self._models[series] = number + 1
            if self._logged is not None and number < len(stored):
                if client.get_logged_model(stored[number].model_id).metrics:
                    self._with_points.add(stored[number].model_id)
                return stored[number]
        return stock(client, experiment_id, name, source_run_id, *args, **kwargs)

    def _log_outputs(self, stock: Callable[..., Any], client: Any, run_id: str, models: list[Any]) -> None:
        if not self._is_repeat(run_id):
            outputs = client.get_run(run_id).outputs
            known = {each.model_id for each in outputs.model_outputs} if outputs else set()
            stock(client, run_id, [each for each in models if each.model_id not in known])

    def _unless_taking_over(self, stock: Callable[..., Any], client: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_repeat(args[0] if args else kwargs.get("run_id")):
            return stock(client, *args, **kwargs)
        return None if kwargs.get("synchronous", True) else self._done()

    def _log_metric(
        self,
        stock: Callable[..., Any],
        client: Any,
        run_id: str,
        key: str,
        value: Any,
        timestamp: int | None = None,
        step: int | None = None,
        synchronous: bool = True,
        **more: Any,
    ) -> Any:
        timestamp = time.time_ns() // 10**6 if timestamp is None else timestamp
        result = None
        if not self._is_repeat(run_id) and self._is_new(client, (run_id, key), step or 0, timestamp):
            result = stock(
                client, run_id, key, value, timestamp, step, synchronous or _is_local(client), **more
            )
        return None if synchronous else result or self._done()

    def _log_batch(
        self,
        stock: Callable[..., Any],
        client: Any,
        run_id: str,
        metrics: Any = (),
        params: Any = (),
        tags: Any = (),
        synchronous: bool = True,
    ) -> Any:
        result = None
        if not self._is_repeat(run_id):
            new = [each for each in metrics if self._is_wanted(client, run_id, each)]
            result = stock(client, run_id, new, params, tags, synchronous or _is_local(client))
        return None if synchronous else result or self._done()

    def _is_wanted(self, client: Any, run_id: str, point: Any) -> bool:
        """MLflow logs a step's points again for that step's model. Only some stores keep the copies."""
        series, model = (run_id, point.key), getattr(point, "model_id", None)
        if model and point.timestamp <= self._latest.get(series, (0, 0))[0]:
            return model not in self._with_points
        return self._is_new(client, series, point.step, point.timestamp)

    def _is_repeat(self, run_id: Any) -> bool:
        return self._context.is_muted or (self._context.is_taking_over and run_id not in self._created)

    def _is_new(self, client: Any, series: Series, step: int, timestamp: int) -> bool:
        if self._logged is not None and series not in self._logged:
            self._logged[series] = self._points_since_snapshot(client, series)
        stamps = self._logged[series].get(step) if self._logged else None
        is_new = not stamps
        timestamp = stamps.popleft() if stamps else timestamp
        latest, count = self._latest.get(series, (0, 0))
        if timestamp >= latest:
            self._latest[series] = timestamp, count + 1 if timestamp == latest else 1
        return is_new

    def _points_since_snapshot(self, client: Any, series: Series) -> dict[int, deque[int]]:
        latest, count = self._latest.get(series, (self._restored_at, 0))
        history = client.get_metric_history(*series)
        points = dict.fromkeys((each.timestamp, each.step, repr(each.value)) for each in history)
        stamps: dict[int, deque[int]] = {}
        for timestamp, step, _ in sorted((each for each in points if each[0] >= latest), key=itemgetter(0))[
            count:
        ]:
            stamps.setdefault(step, deque()).append(timestamp)
        return stamps


def _models_of(client: Any, experiment_id: str, series: Series) -> list[Any]:
    """Oldest first."""
    found, token = [], None
    while True:
        page = client.search_logged_models(
            [experiment_id], f"source_run_id = '{series[0]}'", page_token=token
        )
        found += [each for each in page if series[1] in ("", each.name)]
        if not (token := page.token):
            return sorted(found, key=lambda each: each.creation_timestamp)


def _stack() -> list[Any]:
    """The runs that are active on this thread."""
    stack = importlib.import_module("mlflow.tracking.fluent")._active_run_stack
    return stack if isinstance(stack, list) else stack.get()


def _is_local(client: Any) -> bool:
    """What waits in MLflow's queue would die with the process, and a local store is quick enough without."""
    uri = str(client.tracking_uri)
    return uri.startswith(("file:", "sqlite:")) or (":" not in uri and not uri.startswith("databricks"))
