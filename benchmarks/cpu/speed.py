"""End-to-end speed of mmedge's bundles, the paper stack and hand-built deployments.

python -m benchmarks.cpu.speed [reviews] [emoji-images] [emoji-text-images] [emoji-images-paper]
                           [gfun-all]

All contenders take the same distinct test rows, on the same cores, warmed up and interleaved.
"""

import json
import sys
from functools import partial

import numpy as np

import mmedge
from benchmarks.baselines.runtimes.cpu_peers import build_peers
from benchmarks.baselines.runtimes.paper_stack import PaperStack
from benchmarks.support.public_data import (
    EMOJI,
    GFUN,
    REVIEWS,
    WORK_DIRECTORY,
    Experiment,
    get_budget_metric,
    read_distinct_emoji,
    read_emoji,
    read_reviews,
)
from benchmarks.support.timing import measure_throughputs, time_call
from mmedge.export.budget.split_sampling import read_split_samples
from mmedge.runtime.bundle.data_splits import TEST, TRAIN, VAL, DataSplits
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.evaluation.row_selection import RowSelection, get_label_column
from mmedge.runtime.system.threads import parallel_map
from mmedge.runtime.tables.row_parsing import iter_parsed_batches
from mmedge.runtime.tables.table_reader import ReadOptions, TableReader

TIME_LIMITS = {
    "gfun-all": 420,
    "reviews": 300,
    "emoji-text-images": 360,
    "emoji-images-paper": 500,
}  # Other cases use the default.
BUDGET, EXACT, PAPER = "mmedge --max-drop 1", "mmedge exact", "paper stack"


def load_case(name):
    """A run, its table as a frame, and how many rows to time."""
    by_split = {"label": "label", "split": "split"}
    if name == "reviews":
        return (
            Experiment(name, REVIEWS, {"label": "Recommended IND", "ignore": "Rating"}),
            read_reviews(),
            768,
        )
    if name == "emoji-text-images":
        return Experiment(name, EMOJI, by_split | {"epochs": 1}), read_emoji(), 128
    if name == "gfun-all":
        return Experiment(name, EMOJI, GFUN), read_emoji(), 237
    frame = read_distinct_emoji()[["image", "label", "split"]]
    options, rows = {
        "emoji-images": ({"epochs": 4}, 128),
        "emoji-images-paper": ({"epochs": 2, "preset": "paper"}, 48),
    }[name]
    return Experiment(name, frame, by_split | options), frame, rows


def sample_distinct_rows(frame, row_count):
    """Rows in random order, no two with one image."""
    frame = frame.sample(frac=1, random_state=0)
    return (frame.drop_duplicates("image") if "image" in frame else frame)[:row_count].to_dict(
        "records"
    )


def predict_labels(model, rows, batch_size):
    predictions = model.predict(rows, batch_size=batch_size)["prediction"].to_pylist()
    return list(map(str, predictions))


def build_encoder_runner(model, rows):
    """Its encoders alone, on preprocessed arrays."""
    backend = model.pipeline.backend
    ((_, batch),) = iter_parsed_batches(TableReader(rows), model.spec.columns, len(rows))
    prepared = model.pipeline.prepare(batch)

    def run(_):
        for branch in (branch for branch in model.spec.branches if branch.has_encoder):
            name, buckets = branch.stages[0], prepared[branch.name][0].buckets
            if name in backend.parallel_stages:
                parallel_map(backend.parallel_stages[name], buckets)
            else:
                list(map(backend.stages[name], buckets))

    return run


def measure_single_row_latency(contenders, rows):
    for row in rows[:8]:
        for contender in contenders.values():
            contender([row])
    latencies_ms = {
        name: [1000 * time_call(contender, [row]) for row in rows]
        for name, contender in contenders.items()
    }
    return {
        name: {"p50_ms": np.percentile(values, 50), "p99_ms": np.percentile(values, 99)}
        for name, values in latencies_ms.items()
    }


def measure_batch_dependence(model, rows):
    """The largest change in a probability, at batch size 1 and in reverse order."""

    def predict_probabilities(rows, batch_size):
        output = model.predict(rows, batch_size=batch_size)
        return np.array([output[f"p_{name}"] for name in model.spec.label.classes])

    expected = predict_probabilities(rows, 256)
    variants = predict_probabilities(rows, 1), predict_probabilities(rows[::-1], 50)[:, ::-1]
    return float(max(np.abs(variant - expected).max() for variant in variants))


def run_case(run, frame, row_count):
    checkpoint = run.get_checkpoint()
    bundle = run.get_bundle("budget", max_drop=1, time_limit=TIME_LIMITS.get(run.name))
    exact = mmedge.load(run.get_bundle("exact", target="cpu", verify_rows=64), device="cpu")
    budgeted, paper = mmedge.load(bundle, device="cpu"), PaperStack(checkpoint)
    splits, label = DataSplits.load(checkpoint).parts, exact.spec.label.column
    rows_by_split = read_split_samples(
        checkpoint,
        exact.spec,
        RowSelection(
            DataSplits.load(checkpoint),
            exact.spec,
            run.table,
            ReadOptions(),
            get_label_column(exact.spec),
        ),
    )
    peers = build_peers(
        checkpoint,
        exact,
        rows_by_split[TRAIN],
        rows_by_split[VAL],
        WORK_DIRECTORY / f"{run.name}.peers",
    )
    test = frame[splits == TEST]
    tuning = sample_distinct_rows(frame[splits == TRAIN], row_count // 2)
    rows = sample_distinct_rows(test, row_count)

    tuned = {name: peer.tune(exact, tuning) for name, peer in peers.items()}
    contenders = {
        name: partial(predict_labels, m, batch_size=256)
        for name, m in ((BUDGET, budgeted), (EXACT, exact))
    }
    contenders |= {
        name: partial(predict_labels, model, batch_size=1024) for name, model in tuned.items()
    }
    accuracy = {
        name: get_budget_metric(exact.spec)(test[label], contender(test))
        for name, contender in contenders.items()
    }
    drops = {name: 100 * (accuracy[EXACT] - value) for name, value in accuracy.items()}
    paper_variants = (partial(paper.predict, batch_size=batch_size) for batch_size in (8, 32))
    paper.predict(tuning[:8], 8)
    contenders[PAPER] = min(paper_variants, key=lambda contender: time_call(contender, tuning[:64]))
    # The faster precision of each engine, regardless of its accuracy.
    encoder_runners = {
        f"{n}, encoder alone": build_encoder_runner(tuned[n], rows)
        for n in tuned
        if n.endswith("INT8")
    }

    metrics = measure_throughputs(contenders | encoder_runners, rows)
    throughputs = {name: value["rows_per_s"] for name, value in metrics.items()}
    fastest_peer = max((name for name in tuned if drops[name] <= 1), key=throughputs.get)
    latency_contenders = {name: contenders[name] for name in (BUDGET, EXACT, fastest_peer, PAPER)}
    for name, value in measure_single_row_latency(
        latency_contenders, sample_distinct_rows(test, min(4 * row_count, 400))
    ).items():
        metrics[name] |= value
    for name in accuracy:
        metrics[name] |= {"accuracy": accuracy[name], "drop": drops[name]}
    report = read_manifest(bundle).budget
    return {
        "plan": str(report.chosen),
        "expected_drop": [report.chosen.drop, report.chosen.error],
        "test_drop": [report.outcomes[0].drop, *report.outcomes[0].interval],
        "export_seconds": report.seconds,
        "rows": {"timed": len(rows), "scored": len(test)},
        "fastest_peer_within_1_point": fastest_peer,
        "against_that_peer": throughputs[BUDGET] / throughputs[fastest_peer],
        "against_the_fastest_encoder_alone": throughputs[BUDGET]
        / max(map(throughputs.get, encoder_runners)),
        "against_the_paper_stack": throughputs[BUDGET] / throughputs[PAPER],
        "largest_change_with_the_batch": measure_batch_dependence(
            budgeted, sample_distinct_rows(test, 500)
        ),
        "sides": metrics,
    }


if __name__ == "__main__":
    case_names = "reviews", "emoji-images", "emoji-text-images", "emoji-images-paper", "gfun-all"
    for name in sys.argv[1:] or case_names:
        print(json.dumps({name: run_case(*load_case(name))}), flush=True)
