"""manifest.json: the one contract between export and the runtime."""

from typing import Literal, Self, get_args

from mmedge.runtime.bundle.budget_report import BudgetReport
from mmedge.runtime.bundle.record import Record
from mmedge.runtime.bundle.spec import ModelSpec

type Target = Literal["cpu", "gpu"]
Precision = Literal["fp32", "fp16", "bf16", "int8"]  # From the highest to the lowest.


class TensorEntry(Record):
    """A stage's input or output. A name in `shape` is a dynamic axis."""

    name: str
    dtype: Literal["float32", "int32", "uint8"]
    shape: list[int | str]


class GraphEntry(Record):
    files: list[str]  # The .onnx file, then its weights.
    precision: Precision


class KernelEntry(Record):
    """Replaces the stage's whole graph on a GPU."""

    name: Literal["compressor"]
    parameters: str


class StageEntry(Record):
    inputs: list[TensorEntry]
    outputs: list[TensorEntry]
    limits: dict[str, int]  # The largest size of each dynamic axis; the smallest is 1.
    graphs: dict[Target, GraphEntry]
    # For ONNX Runtime on a GPU, instead of the `gpu` graph: FP16, with its own fused operators.
    onnxruntime_gpu_graph: GraphEntry | None = None
    kernel: KernelEntry | None = None
    self_test: str

    def list_files(self) -> set[str]:
        graphs = filter(None, (*self.graphs.values(), self.onnxruntime_gpu_graph))
        files = {self.self_test, *(file for graph in graphs for file in graph.files)}
        return files | {self.kernel.parameters} if self.kernel else files


class VerificationResult(Record):
    """The comparison of one target's graphs with a reference, on real rows."""

    target: Target
    precision: Precision
    ran_on: str
    reference: str
    rows: int
    # Of a classifier. `close` is the fraction of rows whose probabilities are all within 1e-3.
    close: float | None = None
    same_label: float = 1.0
    largest_gap: float = 0.0
    # For a plan under a budget: the expected drop from changed labels in points, and its limit.
    lost: float | None = None
    allowed: float = 0.0
    # Of a shared space: the lowest cosine of any embedding with its reference, and its limit.
    cosine: float | None = None
    least_cosine: float = 0.0

    @property
    def has_passed(self) -> bool:
        if self.cosine is not None and self.cosine < self.least_cosine:
            return False
        if self.lost is not None:
            return self.lost <= self.allowed
        is_fp32_classifier = self.precision == "fp32" and self.close is not None
        return (self.close or 0 if is_fp32_classifier else self.same_label) >= 0.995

    def __str__(self) -> str:
        details = [] if self.cosine is None else [f"lowest cosine {self.cosine:.6f}"]
        if self.close is not None:
            details += [
                f"{self.close:.2%} within 1e-3",
                f"{self.same_label:.2%} with the same label",
            ]
            details += [f"largest difference {self.largest_gap:.1e}"]
        details += [] if self.lost is None else [f"an expected drop of {self.lost:.2f} points"]
        return (
            f"{self.target} graphs ({self.precision}, {self.ran_on}) against {self.reference} on "
            f"{self.rows:,} rows: {', '.join(details)}"
        )


class Manifest(Record):
    format_version: int = 2
    spec: ModelSpec
    stages: dict[str, StageEntry]
    verification: list[VerificationResult]
    budget: BudgetReport | None = None
    cpu_backend: str | None = None  # The --backend of the export, if that named a CPU backend.
    checksums: dict[str, str]

    def list_targets(self) -> list[Target]:
        return list(next(iter(self.stages.values())).graphs)

    def get_precision(self, target: Target) -> Precision:
        """The lowest precision of any stage."""
        precisions = (stage.graphs[target].precision for stage in self.stages.values())
        return max(precisions, key=get_args(Precision).index)

    def select_graphs(self, backend: str) -> Self:
        """A copy whose `gpu` graphs are the ones that `backend` runs."""
        stages = dict(self.stages)
        for name, stage in stages.items():
            if backend == "onnxruntime" and stage.onnxruntime_gpu_graph:
                graphs = stage.graphs | {"gpu": stage.onnxruntime_gpu_graph}
                stages[name] = stage.model_copy(update={"graphs": graphs})
        return self.model_copy(update={"stages": stages})

    @property
    def has_onnxruntime_graphs_selected(self) -> bool:
        return any(
            stage.onnxruntime_gpu_graph in stage.graphs.values() for stage in self.stages.values()
        )

    @property
    def preferred_cpu_backend(self) -> str | None:
        return self.budget.backend if self.budget and not self.is_exact else self.cpu_backend

    @property
    def is_exact(self) -> bool:
        return not (self.budget and self.budget.chosen)
