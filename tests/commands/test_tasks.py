"""Regression and multilabel models, from training to each output format."""

import csv
import io
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

import mmedge
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.profiling.ablation import score_with_ablations
from mmedge.runtime.tables.table_reader import ReadOptions
from tests.support.fault_injection import run_until_killed
from tests.support.listings import TAG_PREMIUMS, generate_listings, write_listings

METHODS = "magnum", "gfun"


@pytest.fixture(scope="module")
def new_rows():
    return generate_listings(600, 1)


@pytest.fixture(scope="module")
def new_table(tmp_path_factory):
    return write_listings(tmp_path_factory.mktemp("listings") / "new.csv", 60, 1)


@pytest.mark.parametrize("method", METHODS)
def test_a_huge_skewed_price_is_learned_with_calibrated_intervals(method, train_listings, new_rows):
    model = mmedge.load(train_listings(method, "price"), device="cpu")
    output, scores = model.predict(new_rows).to_pandas(), model.evaluate(new_rows)
    prices = np.array([float(row["price"][1:].replace(",", "")) for row in new_rows])
    assert list(output) == [
        "prediction",
        "prediction_lower",
        "prediction_upper",
        "warning",
        "error",
    ]
    assert scores["score"] == pytest.approx(metrics.r2_score(prices, output["prediction"]))
    assert (scores["task"], scores["metric"]) == ("regression", "r2")
    assert np.median(np.abs(np.log(output["prediction"] / prices))) < 0.3  # A constant has 0.8.
    assert 0.78 < scores["interval_coverage"] < 0.99  # Calibrated on 75 rows.
    if method == "magnum":  # Only it reads the column that says how noisy a price is.
        widths = np.log(output["prediction_upper"] / output["prediction_lower"])
        by_condition = widths.groupby(np.array([row["condition"] for row in new_rows])).mean()
        assert by_condition["unknown"] > 1.3 * by_condition["inspected"]


@pytest.mark.parametrize("method", METHODS)
def test_tags_are_learned_including_rows_with_none(method, train_listings, new_rows):
    model = mmedge.load(train_listings(method, "tags"), device="cpu")
    output, scores = model.predict(new_rows), model.evaluate(new_rows)
    names = [f"p_{tag}" for tag in TAG_PREMIUMS]
    assert output.column_names == ["prediction", *names, "warning", "error"]
    predictions = map("; ".join, output["prediction"].to_pylist())
    assert (
        np.mean([row["tags"] == tags for row, tags in zip(new_rows, predictions, strict=True)])
        > 0.9
    )
    assert (scores["rows"], scores["metric"]) == (600, "f1_macro") and scores["score"] > 0.95


def test_multilabel_output_formats_and_threshold(multilabel_bundle, new_table, cli, tmp_path):
    command = "predict", multilabel_bundle, new_table, "--decision-threshold", 1e-5
    cli(*command, "-o", tmp_path / "out.parquet")
    cli(*command, "-o", tmp_path / "out.jsonl")
    rows = pq.read_table(tmp_path / "out.parquet").to_pylist()
    expected = [[tag for tag in TAG_PREMIUMS if row[f"p_{tag}"] >= 1e-5] for row in rows]
    assert [row["prediction"] for row in rows] == expected
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == expected
    csv_rows = csv.DictReader(io.StringIO(cli(*command).stdout))
    assert [row["prediction"] for row in csv_rows] == list(map("; ".join, expected))
    scores = json.loads(cli("evaluate", *command[1:], "--json").stdout)
    model = mmedge.load(multilabel_bundle)
    assert scores == model.evaluate(new_table, decision_threshold=1e-5)
    assert scores["score"] < model.evaluate(new_table)["score"]


@pytest.mark.parametrize(
    ("fixture", "metric"), [("regression_bundle", "r2"), ("multilabel_bundle", "f1_macro")]
)
def test_reports_name_the_metric_and_skip_training_rows(fixture, metric, listings, cli, request):
    bundle = request.getfixturevalue(fixture)
    assert metric in cli("info", bundle).stdout
    assert f"The model's metric, {metric}, is" in cli("evaluate", bundle, listings).stdout
    assert 50 < mmedge.load(bundle).evaluate(listings)["rows"] < 100


def test_label_lists_resume_only_under_the_same_threshold(
    multilabel_bundle, new_table, cli, tmp_path
):
    arguments = "predict", multilabel_bundle, new_table, "--batch-size", 10
    output = "-o", tmp_path / "out.csv"
    run_until_killed(Pipeline.run, 3, *arguments, *output)
    cli(*arguments, *output, "--resume", "--decision-threshold", 0.1, status=1)
    assert "Resuming after row" in cli(*arguments, *output, "--resume").stderr
    assert (tmp_path / "out.csv").read_text() == cli(*arguments).stdout


def test_a_failed_row_has_no_interval_and_a_bad_label_is_an_error(regression_bundle, new_rows):
    model = mmedge.load(regression_bundle)
    rows = [new_rows[0] | {"floor": "top"}, new_rows[1] | {"price": "soon"}, *new_rows[2:20]]
    failed, succeeded = model.predict(rows[:2]).to_pylist()
    assert [name for name, cell in failed.items() if cell is not None] == ["error"]
    assert succeeded["prediction_lower"] < succeeded["prediction"] < succeeded["prediction_upper"]
    scores = model.evaluate(rows)
    assert (scores["rows"], scores["errors"]) == (18, 2)


def test_options_that_do_not_fit_the_task_exit_with_status_2(
    regression_bundle, listings, cli, tmp_path
):
    for command in ("predict", "evaluate"):
        cli(command, regression_bundle, listings, "--decision-threshold", 0.5, status=2)
    result = cli(
        "train", listings, "--label", "price", "--metric", "f1", "-o", tmp_path / "m", status=2
    )
    assert "is read as regression" in result.stderr


def test_compared_models_are_scored_on_the_same_rows(train_listings, listings):
    models = [
        mmedge.load(train_listings("gfun", label), device="cpu") for label in ("price", "tags")
    ]
    price, tags = score_with_ablations(models, listings, ReadOptions(), 500)
    assert (price.figure, tags.figure) == ("r2", "f1 macro")
    assert price.rows == tags.rows <= min(model.evaluate(listings)["rows"] for model in models)
