"""Finds the loops around an optimizer's step, by following calls by name through the script's source.

Names can mislead. So at run time the loop's variables have a say, and a step outside the loops is refused.
"""

import ast
import inspect
import re
from collections.abc import Iterable, Mapping
from enum import Enum, Flag, auto
from types import FunctionType
from typing import Any

from torchpass_hpc.source import files, function_values
from torchpass_hpc.source.files import Function, Loop, last_name
from torchpass_hpc.source.user_code import is_own_module
from torchpass_hpc.values import torch_internals

_OPTIMIZER = re.compile(r"opt(?!ion)|scaler|engine|adam|sgd", re.I)
_NO_OPTIMIZER = re.compile(r"sched|prof|env|bar|progress|timer|warmup|lr$|^lr|decay", re.I)
_BACKWARD = re.compile(r"backward|^grad$")
_PROMISING = re.compile(r"train.|.train|epoch|fit|.step|step.|batch|update|iter.")
_NO_TRAINING = re.compile(r"print|log|save|scale_loss|format")
_DEEPEST = 12
_UNKNOWN = object()


class Role(Enum):
    STEPS = auto()
    EPOCHS = auto()


class Does(Flag):
    NOTHING = 0
    BACKWARD = auto()
    ZERO_GRAD = auto()
    SOME_STEP = auto()
    OPTIMIZER_STEP = auto()
    TRAINING_LOOP = auto()
    HANDS_OVER_STEP = auto()
    """A function that makes a whole step is passed on. It may be called here, or in a loop further in."""


_known: dict[tuple[ast.AST, int], Does] = {}


def role_of(loop: Loop, variables: Mapping[str, Any] = {}) -> Role | None:
    return _role(loop, _Reader(variables, loop).does(_turn(loop)))


def may_train(loop: Loop) -> bool:
    """A function that is imported in some roundabout way will be known only when the loop runs."""
    names = (
        last_name(node.func) for node in files.in_scope(loop) if isinstance(node, ast.Call) and _is_bare(node)
    )
    return bool(role_of(loop) or any(_is_promising(name) for name in names))


def trains(statements: list[ast.stmt]) -> bool:
    return bool(_Reader({}, statements[0]).does(statements) & ~Does.SOME_STEP)


def _is_bare(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Name) or "train" in ast.unparse(call.func).lower()


def _is_promising(name: str) -> bool:
    return bool(_PROMISING.search(name) or name == "train") and not files.functions.get(name)


def _turn(loop: Loop) -> list[ast.AST]:
    return [*([loop.test] if isinstance(loop, ast.While) else []), *loop.body]


def _role(loop: Loop, does: Does) -> Role | None:
    if _is_whole_step(does):
        return None if _goes_over_optimizers(loop) else Role.STEPS
    if Does.TRAINING_LOOP in does:
        return Role.EPOCHS
    steps = does & (Does.OPTIMIZER_STEP | Does.HANDS_OVER_STEP) or Does.SOME_STEP | Does.ZERO_GRAD in does
    return Role.STEPS if steps and not _goes_over_optimizers(loop) else None


def _is_whole_step(does: Does) -> bool:
    return Does.BACKWARD in does and bool(does & (Does.SOME_STEP | Does.OPTIMIZER_STEP))


def _handed_over(does: Does) -> Does:
    """Anything less, such as an optimizer's closure, is as good as called."""
    return Does.HANDS_OVER_STEP if _is_whole_step(does) else does


def _goes_over_optimizers(loop: Loop) -> bool:
    """As in `for optimizer in optimizers: optimizer.step()`, or `scaler.step(optimizer)`."""
    if isinstance(loop, ast.While):
        return False
    targets = _names_in(loop.target)
    calls = [node for node in files.in_scope(loop) if isinstance(node, ast.Call)]
    steps = [call for call in calls if last_name(call.func) == "step"]
    return any(
        targets & _names_in(call if "scaler" in ast.unparse(call.func) else call.func) for call in steps
    )


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


class _Reader:
    def __init__(self, variables: Mapping[str, Any], place: ast.AST | None, depth: int = 0) -> None:
        self._variables = variables
        self._place = place
        self._depth = depth

    def does(self, nodes: Iterable[ast.AST]) -> Does:
        """Directly, that is: not counting what a training loop among them does."""
        does = Does.NOTHING
        for node in nodes:
            if isinstance(node, Loop):
                inner = self.does(_turn(node))
                does |= Does.TRAINING_LOOP if _role(node, inner) else inner
                does |= self.does([*node.orelse, *([node.iter] if isinstance(node, ast.For) else [])])
            elif isinstance(node, ast.Lambda):
                does |= _handed_over(self.does([node.body]))
            elif not isinstance(node, Function | ast.ClassDef):
                does |= self.does(ast.iter_child_nodes(node))
                if isinstance(node, ast.Call):
                    does |= self._call(node)
        return does

    def _call(self, call: ast.Call) -> Does:
        name = last_name(call.func)
        does = Does.BACKWARD if _BACKWARD.search(name) else Does.NOTHING
        does |= Does.ZERO_GRAD if name == "zero_grad" else Does.NOTHING
        if isinstance(call.func, ast.Attribute) and name == "step":
            does |= self._step(call.func.value)
        if self._is_handed_an_optimizer(call):
            does |= Does.BACKWARD | Does.OPTIMIZER_STEP
        handed = (files.functions.get(each.id, ()) for each in call.args if isinstance(each, ast.Name))
        for function in (each for found in handed for each in found):
            does |= _handed_over(self._function(function, function))
        for callee in self._callees(call):
            does |= self._function(callee, callee)
        # Whatever a variable holds just now, since a loop that also evaluates is judged only once.
        for value in function_values.held_by(call.func, self._place):
            does |= self._function(*value)
        # A scheduler may wrap an optimizer. But a `step` with a backward pass is some optimizer's own.
        if name == "step" and isinstance(call.func, ast.Attribute) and not self._step(call.func.value):
            return does & ~Does.BACKWARD
        return does

    def _is_handed_an_optimizer(self, call: ast.Call) -> bool:
        """As in `loss_scaler(loss, optimizer)`, where an object does both the backward pass and the step."""
        labels = [last_name(each) for each in (*call.args, *(keyword.value for keyword in call.keywords))]
        has_both = any("loss" in each.lower() for each in labels[:1]) and any(map(_OPTIMIZER.match, labels))
        name = last_name(call.func)
        return has_both and not (
            files.functions.get(name) or files.methods.get(name) or _NO_TRAINING.search(name)
        )

    def _step(self, receiver: ast.expr) -> Does:
        value = self._value(receiver)
        if value is _UNKNOWN:
            label = last_name(receiver) or ast.unparse(receiver)
        else:
            label = " ".join(kind.__name__ for kind in type(value).__mro__)
        if "Optimizer " in label or (_OPTIMIZER.search(label) and not _NO_OPTIMIZER.search(label)):
            return Does.OPTIMIZER_STEP
        return Does.NOTHING if _NO_OPTIMIZER.search(label) else Does.SOME_STEP

    def _callees(self, call: ast.Call) -> list[Function]:
        name = last_name(call.func)
        if not isinstance(call.func, ast.Attribute):
            value = self._value(call.func)
            if value is _UNKNOWN:  # Perhaps an object of a class of the script's that steps when called.
                calling = files.methods.get("__call__", []) if _OPTIMIZER.search(name) else []
                return files.functions.get(name) or calling
            value = getattr(value, "func", value) if type(value).__name__ == "partial" else value
            if inspect.isroutine(value) or inspect.isclass(value):
                name = value.__name__ if value.__name__ in files.methods | files.functions else name
                return [*files.functions.get(name, ()), *files.methods.get(name, ())]
            is_own = callable(value) and is_own_module(getattr(type(value).__call__, "__module__", None))
            return files.methods.get("__call__", []) if is_own else files.functions.get(name, [])
        receiver, value = call.func.value, self._value(call.func.value)
        if inspect.ismodule(value) or (value is _UNKNOWN and last_name(receiver) in files.modules):
            is_own = not inspect.ismodule(value) or is_own_module(value.__name__)
            return files.functions.get(name, []) if is_own else []
        if value is not _UNKNOWN:
            method = inspect.getattr_static(value, name, None)
            if inspect.isroutine(method) and not is_own_module(getattr(method, "__module__", None)):
                return []
            if inspect.isfunction(method) and (definition := _definition(method, name)):
                return [definition]
        elif name == "train" and not re.search(r"self$|train|runner|engine", ast.unparse(receiver), re.I):
            return []  # model.train()
        return files.methods.get(name, [])

    def _function(self, function: ast.AST, place: ast.AST | None) -> Does:
        key = (function, len(files.indexed))
        if key not in _known:
            if self._depth > _DEEPEST:
                return Does.NOTHING
            _known[key] = Does.NOTHING  # For a function that calls itself.
            assert isinstance(function, Function | ast.Lambda)
            body = function.body if isinstance(function, Function) else [function.body]
            _known[key] = _Reader({}, place, self._depth + 1).does(body)
        return _known[key]

    def _value(self, expression: ast.expr) -> Any:
        """Without running any of the script."""
        if isinstance(expression, ast.Name):
            value = self._variables.get(expression.id)
        elif (
            isinstance(expression, ast.Attribute) and (owner := self._value(expression.value)) is not _UNKNOWN
        ):
            value = _member(owner, expression.attr)
        else:
            value = None
        return _UNKNOWN if value is None else value


def _definition(function: FunctionType, name: str) -> Function | None:
    """None if a decorator hides it."""
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    file = files.read(code.co_filename) if code.co_name == name else None
    found = file and file.scope(code.co_name, code.co_firstlineno)
    return found if isinstance(found, Function) else None


def _member(owner: object, name: str) -> object:
    members = getattr(owner, "__dict__", {})
    return members[name] if name in members else members.get(torch_internals.LAYERS, {}).get(name)
