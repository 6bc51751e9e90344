"""The options of `mmedge export`, which are the keywords of `export_bundle`."""

import math
from dataclasses import dataclass
from pathlib import Path

from mmedge.runtime.backends.devices import parse_device_index
from mmedge.runtime.backends.selection import select_backend
from mmedge.runtime.bundle.manifest import Precision, Target
from mmedge.runtime.bundle.verification import DEFAULT_VERIFY_ROWS
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.tables.table_reader import TableSource
from mmedge.train.common_options import CommonOptions


@dataclass(frozen=True)
class ExportBackends:
    """What `backend` and `device` resolve to on this machine."""

    cpu: str
    gpu: tuple[str, int] | None  # The backend and device index to build engines for, if any.


@dataclass(frozen=True, kw_only=True)
class ExportOptions(CommonOptions):
    target: Target | None = None
    backend: str = "auto"
    precision: Precision | None = None
    max_drop: float | None = None
    time_limit: float | None = None
    data: TableSource = None
    verify_rows: int = DEFAULT_VERIFY_ROWS

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target not in (None, "cpu", "gpu"):
            raise MmedgeError(f"--target is {self.target!r}. Expected cpu or gpu.")
        if self.precision not in (None, "fp32", "fp16"):
            raise MmedgeError(f"--precision is {self.precision!r}. Expected fp32 or fp16.")
        if (self.target, self.precision) == ("cpu", "fp16"):
            raise MmedgeError("FP16 is for GPU graphs. Leave out --precision, or --target cpu.")
        if self.max_drop is not None and not 0 <= self.max_drop <= 100:
            raise MmedgeError(
                f"--max-drop is {self.max_drop}. Expected points of the metric, from 0 to 100."
            )
        if self.time_limit is not None and not self.has_budget:
            raise MmedgeError("--time-limit bounds the search under a budget. Add --max-drop.")
        if self.time_limit is not None and not 0 < self.time_limit < math.inf:
            raise MmedgeError(f"--time-limit is {self.time_limit}. Expected seconds, above 0.")

    @property
    def has_budget(self) -> bool:
        return self.max_drop is not None

    @property
    def targets(self) -> list[Target]:
        return [self.target] if self.target else ["cpu", "gpu"]

    @property
    def gpu_precision(self) -> Precision:
        return self.precision or "fp16"

    def check_engine_build(self, bundle_directory: Path, has_output: bool) -> None:
        """Reject the options that apply only to exporting a checkpoint."""
        is_cpu = self.device and parse_device_index(self.device) is None
        if has_output or self.target or self.precision or self.has_budget or is_cpu:
            raise MmedgeError(
                f"{bundle_directory} is already a bundle, so export only builds its engines for "
                "this machine's GPU. Leave out -o, --target, --precision, --max-drop and "
                "--device cpu."
            )

    def resolve_backends(self) -> ExportBackends:
        """Writing graphs needs no GPU, but a backend or GPU that was requested must work."""
        is_explicit = self.backend in ("tensorrt", "openvino") or (
            self.device is not None and parse_device_index(self.device) is not None
        )
        targets: list[Target] = self.targets if is_explicit else ["cpu", *self.targets]
        backend, gpu_index = select_backend(self.backend, self.device, targets)
        requested_cpu_backend = "auto" if self.backend == "tensorrt" else self.backend
        preferred = "openvino" if self.has_budget else None
        cpu_backend, _ = select_backend(requested_cpu_backend, "cpu", ["cpu"], preferred)
        return ExportBackends(cpu_backend, None if gpu_index is None else (backend, gpu_index))
