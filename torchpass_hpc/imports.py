"""Acts on a module once the script has imported it. Importing it for the script would cost seconds."""

import copy
import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, callback))


def around_each_import(context: Callable[[ModuleType], AbstractContextManager[None]]) -> None:
    """From now on, the code of each Python module runs inside that context.

    torch.compile imports modules while it traces. So the context is hidden from it and its fake tensors.
    """
    execute: Callable[[SourceFileLoader, ModuleType], None] = SourceFileLoader.exec_module
    guards: list[Callable[[], AbstractContextManager[None]]] = []

    def without_torch_modes() -> ExitStack:
        stack = ExitStack()
        for guard in guards:
            stack.enter_context(guard())
        return stack

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        with ExitStack() as around_exit, ExitStack() as entered:
            with without_torch_modes():
                entered.enter_context(context(module))
            try:
                execute(loader, module)
            finally:
                around_exit.enter_context(without_torch_modes())

    def hide_from(torch: ModuleType) -> None:
        guards.extend((torch._C.DisableTorchFunction, torch._C._DisableTorchDispatch))
        frames = torch._C._dynamo.eval_frame
        with_all_that_it_calls = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(exec_module.__code__, with_all_that_it_calls)

    SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign, assignment]
    when_imported("torch", hide_from)


class HiddenModule:
    """Keeps a loaded module out of `sys.modules`, to call back when the script imports it."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._module = sys.modules[name]
        self._callback = callback
        self.hide()

    def hide(self) -> None:
        del sys.modules[self._module.__name__]
        sys.meta_path.insert(0, self)

    def show(self) -> None:
        sys.modules[self._module.__name__] = self._module
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._module.__name__ or not (spec := copy.copy(self._module.__spec__)):
            return None

        def show_then_call_back(module: ModuleType) -> None:
            self.show()  # An import returns whatever is in sys.modules afterwards.
            self._callback()

        spec.loader = SourceFileLoader(name, str(spec.origin))
        spec.loader.exec_module = show_then_call_back  # type: ignore[method-assign]
        return spec


class _AfterImport:
    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_call_back(module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._callback(sys.modules[name])  # A loader may have put another in its place.

        spec.loader.exec_module = execute_then_call_back  # type: ignore[method-assign]
        return spec
