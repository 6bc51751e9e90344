"""Test accuracy of the edge preset, and how well its bundles agree with their checkpoints.

python -m benchmarks.cpu.accuracy [reviews] [reviews-rating] [emoji-text-images]
"""

import json
import sys

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline

import mmedge
from benchmarks.support.public_data import EMOJI, REVIEWS, Experiment, read_reviews
from mmedge.runtime.bundle.data_splits import TEST, TRAIN, DataSplits
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.evaluation.evaluate import evaluate_model
from mmedge.runtime.tables.table_reader import ReadOptions
from mmedge.train.checkpoint import read_checkpoint_metadata

RUNS = {
    "reviews": (
        REVIEWS,
        {"label": "Recommended IND", "ignore": "Rating", "metric": "balanced_accuracy"},
    ),
    "reviews-rating": (REVIEWS, {"label": "Recommended IND", "metric": "balanced_accuracy"}),
    "emoji-text-images": (EMOJI, {"label": "label", "split": "split", "epochs": 1}),
}


def score_review_baselines(splits):
    """On the same training and test rows as the model."""
    frame = read_reviews()
    text, labels = frame["Title"] + " " + frame["Review Text"], frame["Recommended IND"] == "1"
    tfidf = make_pipeline(
        TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True),
        LogisticRegression(class_weight="balanced", max_iter=1000),
    ).fit(text[splits == TRAIN], labels[splits == TRAIN])
    is_test = splits == TEST
    return {
        "tfidf": balanced_accuracy_score(labels[is_test], tfidf.predict(text[is_test])),
        "rating_rule": balanced_accuracy_score(labels[is_test], frame["Rating"][is_test] >= "4"),
    }


def measure_batch_independence(model, splits):
    """The share of 1,000 test reviews with the same output at batch size 1 and shuffled."""
    frame = read_reviews()[splits == TEST][:1000]
    order = np.random.default_rng(0).permutation(len(frame))
    batched = model.predict(frame)["p_1"].to_numpy()
    single_row = model.predict(frame, batch_size=1)["p_1"].to_numpy()
    shuffled = model.predict(frame.iloc[order])["p_1"].to_numpy()
    return {
        "close_at_batch_1": np.mean(np.abs(single_row - batched) <= 1e-3),
        "close_shuffled": np.mean(np.abs(shuffled - batched[order]) <= 1e-3),
    }


def run_case(name):
    table, options = RUNS[name]
    trained = Experiment(name, table, options)
    checkpoint, bundle = trained.get_checkpoint(), trained.get_bundle()
    model = mmedge.load(bundle, device="cpu")
    scores = evaluate_model(model, table, ReadOptions())
    metrics = {key: scores[key] for key in ("rows", "accuracy", "balanced_accuracy")}
    metrics["calibration_error"] = scores["calibration_error"]
    metrics["training_minutes"] = (
        sum(e.seconds for e in read_checkpoint_metadata(checkpoint).history) / 60
    )
    metrics["verification"] = [str(check) for check in read_manifest(bundle).verification]
    if name == "reviews":
        splits = DataSplits.load(checkpoint).parts
        metrics |= score_review_baselines(splits) | measure_batch_independence(model, splits)
    return metrics


if __name__ == "__main__":
    for name in sys.argv[1:] or RUNS:
        print(json.dumps({name: run_case(name)}, indent=1), flush=True)
