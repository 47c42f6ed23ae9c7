"""Compiles the C libraries into the wheel. Without a compiler the wheel is made all the same."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GuardHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        builder = runpy.run_path(str(root / "torchpass_hpc/wire/guard_library.py"))
        libraries = list(map(builder["build"], builder["LIBRARIES"]))
        if not all(libraries):
            self.app.display_warning("no C compiler: jobs whose set-up writes files will not be protected")
        elif version != "editable":
            build_data["force_include"].update({str(each): str(each.relative_to(root)) for each in libraries})
            build_data.update(pure_python=False, tag=f"py3-none-{sysconfig.get_platform().replace('-', '_')}")
