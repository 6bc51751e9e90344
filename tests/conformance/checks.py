"""The invariants of every model, as functions that take a loaded model on any backend or device."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import mmedge
from tests.support.predictions import (
    compute_match_rate,
    get_outputs,
    get_probabilities,
    have_same_directions,
)


@dataclass(frozen=True)
class CheckData:
    """The rows to check on, and how closely two runs on them must agree."""

    rows: list[dict]
    media_root: Path | None = None
    tolerance: float = 1e-3  # Of each probability.
    min_match_rate: float = 1.0  # Below 1 where a near-tie in MAGNUM's matching may flip a row.

    def predict(self, model, **options):
        return model.predict(self.rows, media_root=self.media_root, **options)

    def embed(self, model, **options):
        return model.embed(self.rows, media_root=self.media_root, **options)

    def take(self, row_indices):
        return replace(self, rows=[self.rows[i] for i in row_indices])

    def assert_match(self, actual, expected):
        assert compute_match_rate(actual, expected, self.tolerance) >= self.min_match_rate


def clear_random_cells(rows, rate=0.2):
    """A cleared string is "" in odd rows. Any other cleared cell is None."""
    rng = np.random.default_rng(0)
    return [
        {
            name: cell if rng.random() >= rate else "" if i % 2 and isinstance(cell, str) else None
            for name, cell in row.items()
        }
        for i, row in enumerate(rows)
    ]


def check_batch_size(model, data):
    data.assert_match(data.predict(model, batch_size=1), data.predict(model))


def check_row_and_column_order(model, data):
    order = np.random.default_rng(0).permutation(len(data.rows))
    shuffled_rows = [dict(reversed(data.rows[i].items())) | {"extra": 1} for i in order]
    actual = replace(data, rows=shuffled_rows).predict(model, batch_size=37)
    data.assert_match(actual, data.predict(model).take(order))


def check_padding(model, tolerance=1e-4):
    """On generated rows, whose lengths vary, in random batches that may repeat a row."""
    rng = np.random.default_rng(0)
    rows = clear_random_cells(model.pipeline.generate_rows(rng, 60))
    unpadded = model.predict(rows, batch_size=1)
    for _ in range(8):
        row_indices = rng.integers(60, size=rng.integers(2, 200))
        actual = model.predict([rows[i] for i in row_indices], batch_size=int(rng.integers(2, 100)))
        assert compute_match_rate(actual, unpadded.take(row_indices), tolerance) == 1


def check_missing_input(model, data):
    """An empty cell is not an error, and does not affect the other rows."""
    expected = data.predict(model)
    assert expected["error"].null_count == len(data.rows)
    for column in model.spec.columns:
        incomplete_rows = [row | {column.name: None} for row in data.rows[:8]]
        actual = replace(data, rows=incomplete_rows + data.rows[:8]).predict(model)
        assert actual["error"].null_count == 16, column.name
        assert np.isfinite(get_outputs(actual)).all()
        if model.spec.label.name == "classification":
            np.testing.assert_allclose(get_probabilities(actual).sum(axis=1), 1, atol=1e-5)
        data.assert_match(actual[8:], expected[:8])


def check_save_and_load(model, data, copy_directory):
    """A model's directory is self-contained: a copy of it gives the same predictions."""
    shutil.copytree(model.directory, copy_directory)
    reloaded = mmedge.load(copy_directory, model.backend, model.device)
    data = data.take(range(20))
    assert compute_match_rate(data.predict(reloaded), data.predict(model), 1e-6) == 1


def check_predictions_agree(model, reference, data):
    """With `reference`, which is usually the checkpoint, in any batch."""
    expected = data.predict(reference)
    order = np.random.default_rng(0).permutation(len(data.rows))
    data.assert_match(data.predict(model, batch_size=1), expected)
    data.assert_match(data.take(order).predict(model), expected.take(order))


def check_embeddings_agree(model, reference, data):
    expected = data.embed(reference)
    order = np.random.default_rng(0).permutation(len(data.rows))
    assert have_same_directions(data.embed(model, batch_size=1), expected)
    assert have_same_directions(data.take(order).embed(model, batch_size=32), expected.take(order))
