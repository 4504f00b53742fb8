"""Compiles the CPU kernels into the wheel. Without them, programs take the portable route."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

kernels = runpy.run_path(str(Path(__file__).parent / "ipu_ops" / "tuned" / "build.py"))


class KernelsHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        try:
            kernels["compiler"]()
        except OSError:
            return []
        # For XLA's header. XLA takes kernels that were built with an older one, but not a newer.
        return ["jaxlib==0.10.2; python_version < '3.15'"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        try:
            folder = kernels["build"]()
        except OSError as error:
            self.app.display_warning(f"Installing without the CPU kernels, because {error}")
            return
        build_data["artifacts"].append(f"/{folder.relative_to(self.root).as_posix()}/*")
        build_data |= {"pure_python": False, "infer_tag": True}
