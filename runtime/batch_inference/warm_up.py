"""Runs every stage of a model once, so that no later call waits for one to compile.

A GPU still captures a CUDA graph when it first meets a shape.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mmedge.runtime.batch_inference.stream import InferenceStream
from mmedge.runtime.model import Model
from mmedge.runtime.tables.table_reader import ReadOptions

WARM_UP_ROW_COUNT = 32


def run_every_pass(model: Model, rows: Sequence[Mapping[str, Any]]) -> None:
    """Compute the model's default output, with every row sent through all of a cascade."""
    output = model.create_default_output()
    request = replace(output.request, runs_every_pass=True)
    InferenceStream(model.pipeline, output, rows, ReadOptions(), request=request).to_table()


def warm_up(model: Model) -> None:
    """With a batch and with a single row, since a backend may compile an encoder for each."""
    for row_count in (WARM_UP_ROW_COUNT, 1):
        rows = model.pipeline.generate_rows(np.random.default_rng(0), row_count)
        run_every_pass(model, rows)
    if model.spec.embeddings:
        model.embed(rows)
