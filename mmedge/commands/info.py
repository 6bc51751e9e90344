import json
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mmedge.commands import options
from mmedge.commands.options import PATH
from mmedge.runtime.system.extras import require_extra

if TYPE_CHECKING:
    from mmedge.runtime.bundle.budget_report import BudgetReport

type Sections = dict[str, list[dict[str, Any]]]


@click.command()
@click.argument("model", type=PATH, required=False)
@options.as_json
def info(model: Path | None, as_json: bool) -> None:
    """Describe MODEL or, without one, the backends that work on this machine."""
    from mmedge.runtime.system.console import format_table

    sections, report = _describe_model(model) if model else (_probe_backends(), None)
    if as_json:
        budget = {"budget": report.model_dump()} if report else {}
        click.echo(json.dumps({**sections, **budget}, indent=2))
        return
    tables = (
        format_table(list(rows[0]), (list(row.values()) for row in rows))
        for rows in sections.values()
        if rows
    )
    click.echo("\n\n".join([*tables, *([str(report)] if report else [])]))


def _probe_backends() -> Sections:
    from mmedge.runtime.backends.probe import probe_in_subprocess
    from mmedge.runtime.backends.selection import BACKEND_TARGETS
    from mmedge.runtime.system.threads import parallel_map

    probes = {choice: ["mmedge.runtime.backends.probe", *choice] for choice in BACKEND_TARGETS} | {
        ("torch", "checkpoints"): ["mmedge.train.torch_backend.probe", "cpu"],
        ("torch", "checkpoints on a gpu"): ["mmedge.train.torch_backend.probe", "cuda"],
    }
    errors = parallel_map(lambda command: probe_in_subprocess(*command), list(probes.values()))
    return {
        "backends": [
            {"backend": backend, "for": purpose, "state": error or "works"}
            for (backend, purpose), error in zip(probes, errors, strict=True)
        ]
    }


def _describe_model(directory: Path) -> tuple[Sections, "BudgetReport | None"]:
    from mmedge.runtime.bundle.directory import is_bundle
    from mmedge.runtime.bundle.engine_build import read_local_verifications
    from mmedge.runtime.bundle.loading import read_manifest

    extra_sections: Sections = {}
    report = None
    if is_bundle(directory):
        manifest = read_manifest(directory)
        spec, kind, version = manifest.spec, "bundle", manifest.format_version
        extra_sections["stages"] = [
            {"stage": name}
            | {target: graph.precision for target, graph in stage.graphs.items()}
            | {"onnxruntime gpu": "fp16, fused" if stage.onnxruntime_gpu_graph else ""}
            | {"gpu kernel": stage.kernel.name if stage.kernel else ""}
            for name, stage in manifest.stages.items()
        ]
        local_results = read_local_verifications(manifest)
        checks = [str(result) for result in (*manifest.verification, *local_results)]
        if "gpu" in manifest.list_targets() and not local_results:
            checks.append("not yet on this machine's GPU: run `mmedge export BUNDLE --data DATA`")
        if checks:  # For a plan under a budget, they are in the budget report instead.
            extra_sections["verification"] = [{"verified": check} for check in checks]
        report = manifest.budget
    else:
        with require_extra("train", "Reading a checkpoint"):
            from mmedge.train.checkpoint import read_checkpoint_metadata
        metadata = read_checkpoint_metadata(directory)
        spec, kind, version = metadata.spec, "checkpoint", metadata.format_version
        if pins := metadata.encoders.items():
            extra_sections["encoders"] = [
                {"branch": name, "encoder": pin.source, "revision": pin.revision or ""}
                for name, pin in pins
            ]
        extra_sections["history"] = [
            {"phase": phase, "epoch": i}
            | {name: round(value, 4) for name, value in epoch if name != "phase"}
            for phase, epochs in groupby(metadata.history, lambda epoch: epoch.phase)
            for i, epoch in enumerate(epochs, 1)
        ]
    label = spec.label
    class_names = getattr(label, "classes", [])
    class_summary = ", ".join(class_names[:10]) + (", ..." if len(class_names) > 10 else "")
    return {
        "model": [
            {"method": spec.method, "kind": kind, "format": version}
            | {"label": label.column if label else "", "classes": class_summary}
            | {"task": label.name if label else "", "metric": label.metric if label else ""}
            | {"prediction": label.describe_decision_rule() if label else ""}
        ],
        "columns": [{"column": column.name, "kind": column.kind} for column in spec.columns],
        "plan": [
            {"pass": i, "branches": ", ".join(plan_pass.branches), "head": plan_pass.head}
            | {"goes on under margin": round(plan_pass.threshold, 4) or ""}
            for i, plan_pass in enumerate(spec.passes, 1)
        ],
        "embeddings": [
            {"embedding": embedding.name, "width": embedding.width} for embedding in spec.embeddings
        ],
        **extra_sections,
    }, report
