"""What a stage leaves in the host. It is undone where that can be, or else the host must end."""

import logging
import os
import sys
import threading
from contextlib import suppress
from importlib import invalidate_caches
from pathlib import Path
from typing import Any

import psutil

from etude.schema.variables import forget_read

_INSTALLED = {"site-packages", "dist-packages"}
# Ray stays imported, and keeps to loopback only with these.
_LASTING_VARIABLES = ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_AUTH_TOKEN")


class ProcessState:
    """The process as a stage finds it. It also watches the stage's imports, as a finder."""

    def __init__(self) -> None:
        self._root, self._path, self._modules = Path.cwd(), sys.path[:], set(sys.modules)
        self._variables, self._handlers = dict(os.environ), logging.root.handlers[:]
        self._torch = _torch_settings()
        self._late_imports: set[str] = set()
        sys.meta_path.insert(0, self)
        invalidate_caches()

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if threading.current_thread() is not threading.main_thread():
            self._late_imports.add(name)

    def own_modules(self) -> set[str]:
        """The project's, which the stage has imported."""
        return {n for n in sys.modules.keys() - self._modules if _is_of_project(n, self._root)}

    def why_spoiled(self, memory: int) -> str | None:
        """What the project's code has done that would reach the next stage."""
        if not (own := self.own_modules()):
            return None
        if own & self._late_imports:
            # One that cannot be imported twice would fail as a rollout, and not as the stage.
            return "imports its own modules during rollouts"
        if _has_own_tracer_provider():
            return "sets OpenTelemetry's tracer provider"
        if os.environ.get("CUDA_VISIBLE_DEVICES") != self._variables.get("CUDA_VISIBLE_DEVICES"):
            return "sets CUDA_VISIBLE_DEVICES"
        # A forgotten module's objects often live on, in some library's cache.
        if psutil.Process().memory_info().rss > memory / 2:
            return "may hold much of the memory"
        torch: Any = sys.modules.get("torch")
        uses_torch = torch and any(v is torch for name in own for v in _globals(name).values())
        # Without the settings from before, a change cannot be told.
        if uses_torch and (not self._torch or torch.cuda.is_initialized()):
            return "uses torch"
        return "changes torch's settings" if self._torch not in (None, _torch_settings()) else None

    def restore(self) -> None:
        """Has the next stage import the project's code anew, and read .env again."""
        sys.meta_path.remove(self)
        for name in self.own_modules():
            del sys.modules[name]
        lasting = {name: os.environ[name] for name in _LASTING_VARIABLES if name in os.environ}
        for name in os.environ.keys() - self._variables.keys():
            del os.environ[name]
        os.environ.update(self._variables | lasting)
        forget_read()
        os.chdir(self._root)
        # An installed package stays imported, and so cannot add its folders again.
        sys.path[:] = [p for p in sys.path if p in self._path or _INSTALLED & {*Path(p).parts}]
        logging.root.handlers[:] = self._handlers


def _torch_settings() -> tuple[object, ...] | None:
    if (torch := sys.modules.get("torch")) is None:
        return None
    return (
        *(torch.is_grad_enabled(), torch.get_num_threads()),
        *(torch.get_default_dtype(), torch.get_default_device()),
        *(torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision),
        torch.are_deterministic_algorithms_enabled(),
    )


def _has_own_tracer_provider() -> bool:
    """It can be set only once in a process."""
    trace = sys.modules.get("opentelemetry.trace")
    kind = type(trace.get_tracer_provider()).__module__ if trace else None
    return kind not in (None, "opentelemetry.trace", "etude.runner.tracing")


def _globals(module: str) -> dict[str, Any]:
    # Past the module's own lookup, with which a lazy one would load itself.
    with suppress(AttributeError, KeyError):
        return dict(object.__getattribute__(sys.modules[module], "__dict__"))
    return {}


def _is_of_project(name: str, root: Path) -> bool:
    """By its top package, so that none is left in part. Python and Etude may be there too."""
    top = name.partition(".")[0]
    if spec := _globals(top).get("__spec__"):
        for place in map(Path, spec.submodule_search_locations or filter(None, [spec.origin])):
            if place.is_relative_to(root) and not _INSTALLED & {*place.parts}:
                return top != "etude" and top not in sys.stdlib_module_names
    return False
