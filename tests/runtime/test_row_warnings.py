"""A doubtful row says so in its own `warning`, and an ordinary row has none."""

import csv

import numpy as np
import pandas
import polars
import pytest

import mmedge
from mmedge.runtime.preprocessing.tabular import QuantileScale

OUT_OF_RANGE = "column 'weight_kg': far outside the training range"


@pytest.fixture(scope="module")
def model(bundle):
    return mmedge.load(bundle)


@pytest.mark.parametrize("batch_size", [1, 3, 256])
def test_each_doubtful_row_names_its_column_and_cause(model, rows, batch_size):
    changes_and_warnings = [
        ({}, None),
        ({"depot": f"\u200b{rows[0]['depot']}\0."}, None),
        ({"weight_kg": "16640"}, OUT_OF_RANGE),
        ({"weight_kg": "inf"}, OUT_OF_RANGE),
        ({"posted": "2004-06-24"}, "column 'posted': far outside the training range"),
        (
            {"depot": "moon", "weight_kg": -999},
            f"column 'depot': an unseen category; {OUT_OF_RANGE}",
        ),
        (
            {"posted": rows[0]["posted"][:10] + "T10:00+09:00"},
            "column 'posted': has a time zone, and the training values had none",
        ),
        (dict.fromkeys(rows[0]), "no input at all"),
        ({"depot": "moon", "photo": "gone.jpg"}, None),  # It has an error instead.
    ]
    changes, expected = zip(*changes_and_warnings, strict=True)
    table = [rows[0] | change for change in changes] * 5
    assert model.predict(table, batch_size=batch_size)["warning"].to_pylist() == [*expected] * 5


def test_ordinary_rows_have_no_warning(model, parcels):
    assert model.predict(parcels)["warning"].null_count >= 0.99 * 400


@pytest.mark.parametrize("draw", ["normal", "lognormal", "exponential", "standard_cauchy"])
def test_new_values_of_the_training_distribution_are_rarely_out_of_range(draw):
    training_values, new_values = np.split(
        getattr(np.random.default_rng(0), draw)(size=5000), [400]
    )
    limits = [training_values.min(), training_values.max()]
    low, high = QuantileScale(
        column="a", is_date=False, values=limits, ranks=[0, 1]
    ).compute_limits()
    assert np.mean((new_values < low) | (new_values > high)) < 0.01


@pytest.mark.parametrize("marker_cells", [{"depot": "Total"}, {"posted": "TOTAL:"}, {}])
def test_a_totals_row_keeps_its_row_with_a_warning(bundle, rows, marker_cells, cli, tmp_path):
    total = {"weight_kg": sum(float(row["weight_kg"] or 0) for row in rows[:6])} | marker_cells
    pandas.DataFrame([*rows[:6], total]).to_csv(tmp_path / "t.csv", index=False)
    output = list(csv.DictReader(cli("predict", bundle, tmp_path / "t.csv").stdout.splitlines()))
    assert ["a totals row" in row["warning"] for row in output] == [False] * 6 + [True]


def test_string_columns_of_pandas_and_polars_files_are_kept(model, rows, tmp_path):
    frame = pandas.DataFrame(rows[:40]).astype({"depot": "category"})
    frame.to_parquet(tmp_path / "pandas.parquet")
    polars_frame = polars.DataFrame(rows[:40]).cast({"depot": polars.Categorical})
    polars_frame.write_parquet(tmp_path / "polars.parquet")
    names = ["parcel_id", "depot"]
    for source in (*tmp_path.iterdir(), frame, polars_frame):
        kept = model.predict(source, keep=names).select(names)
        assert kept.to_pylist() == [{name: row[name] for name in names} for row in rows[:40]]
