"""Test scores of each prediction task with default options, from a bundle.

python -m benchmarks.cpu.tasks [adult] [housing] [reviews-balanced] [reviews-stars] [goemotions]
"""

import json
import sys
import time

import numpy as np
import pandas

import mmedge
from benchmarks.support.public_data import DATA_DIRECTORY, REVIEWS, Experiment
from mmedge.runtime.bundle.data_splits import TEST, DataSplits
from mmedge.runtime.tasks.names import TASK_BY_METRIC

RUNS = {
    "adult": (DATA_DIRECTORY / "adult" / "adult.csv.gz", {"label": "income", "split": "split"}),
    "housing": (
        DATA_DIRECTORY / "california-housing" / "housing.csv.gz",
        {"label": "median_house_value", "split": "split"},
    ),
    "reviews-balanced": (
        REVIEWS,
        {"label": "Recommended IND", "ignore": "Rating", "metric": "balanced_accuracy"},
    ),
    "reviews-stars": (
        REVIEWS,
        {"label": "Rating", "ignore": "Recommended IND", "task": "regression"},
    ),
    "goemotions": (
        DATA_DIRECTORY / "goemotions" / "goemotions.csv.gz",
        {"label": "emotions", "split": "split"},
    ),
}


def measure_coverage_by_third(model, test_rows, label):
    """With thirds that have equal row counts, and with thirds of equal width."""
    output = model.predict(test_rows).to_pandas()
    targets, predictions = test_rows[label].to_numpy(), output["prediction"]
    is_covered = (output["prediction_lower"] <= targets) & (targets <= output["prediction_upper"])
    return {
        f"coverage_by_{name}": is_covered.groupby(cut(predictions, 3)).mean().round(3).tolist()
        for name, cut in (("tercile", pandas.qcut), ("third_of_range", pandas.cut))
    }


def run_case(name):
    table, options = RUNS[name]
    experiment, start_time = Experiment(name, table, options), time.process_time()
    checkpoint = experiment.get_checkpoint()
    training_seconds = time.process_time() - start_time
    model = mmedge.load(experiment.get_bundle(target="cpu", verify_rows=200), device="cpu")
    scores = model.evaluate(table)
    keys = "rows", "task", "metric", *TASK_BY_METRIC, "interval_coverage"
    metrics = {key: scores[key] for key in keys if key in scores}
    if scores["task"] == "regression":
        test_indices = np.flatnonzero(DataSplits.load(checkpoint).parts == TEST)
        test_rows = pandas.read_csv(table).iloc[test_indices]
        metrics |= measure_coverage_by_third(model, test_rows, options["label"])
    return metrics | {"training_cpu_seconds": round(training_seconds)}


if __name__ == "__main__":
    for name in sys.argv[1:] or RUNS:
        print(json.dumps({name: run_case(name)}), flush=True)
