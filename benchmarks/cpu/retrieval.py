"""ConFu's accuracy.

python -m benchmarks.cpu.retrieval [xor] [xor-short] [digits] [digits-magnum] [mfeat]
"""

import json
import sys
import time
from functools import partial
from itertools import chain

import numpy as np

import mmedge
from benchmarks.support.public_data import DIGITS, MFEAT, Experiment
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.evaluation.evaluate import evaluate_model
from mmedge.runtime.tables.table_reader import ReadOptions

DIGITS_COLUMNS = {"label": "label", "split": "split", "image": "image", "audio": "audio"}
CONFU_DIGITS = Experiment("digits", DIGITS, DIGITS_COLUMNS | {"model": "confu", "text": "text"})
FUSION_WEIGHTS = {"confu": 0.5, "pairwise": 0.0}
XOR_BIT_COUNTS = (3, 4, 5, 6, 7, 8, 12, 16)


def train_and_evaluate(run):
    start_time = time.perf_counter()
    checkpoint = run.get_checkpoint()
    seconds = round(time.perf_counter() - start_time) or "reused"
    metrics = evaluate_model(mmedge.load(checkpoint, device="cpu"), run.table, ReadOptions())
    recall_at_1 = {name: scores["r1"] for name, scores in metrics.get("retrieval", {}).items()}
    return metrics | {"r1": recall_at_1, "training_seconds": seconds}


def measure_xor(bit_count, row_count=20_000, **options):
    """The lowest Recall@1 of the two-to-one directions."""
    a, b = np.random.default_rng(0).integers(2, size=(2, row_count, bit_count))
    rows = [{"a": x, "b": y, "c": x ^ y} for x, y in zip(a, b, strict=True)]
    name = "-".join(map(str, ["xor", bit_count, row_count, *chain(*options.items())]))
    metrics = train_and_evaluate(Experiment(name, rows, {"model": "confu", **options}))
    return min(recall for direction, recall in metrics["r1"].items() if "+" in direction)


def benchmark_xor(**options):
    return {
        "by_bit_count": {count: measure_xor(count, **options) for count in XOR_BIT_COUNTS},
        "pairwise, 5 bits": measure_xor(5, fusion_weight=0, **options),
    }


def benchmark_digits():
    metrics = train_and_evaluate(CONFU_DIGITS)
    keys = ("rows", "r1", "zero_shot", "few_shot", "linear_probe")
    checks = read_manifest(CONFU_DIGITS.get_bundle()).verification
    return {name: metrics[name] for name in (*keys, "training_seconds")} | {
        "verification": [*map(str, checks)]
    }


def benchmark_digits_magnum():
    metrics = train_and_evaluate(
        Experiment("digits-magnum", DIGITS, DIGITS_COLUMNS | {"ignore": ["text", "speaker"]})
    )
    return {name: metrics[name] for name in ("rows", "accuracy", "training_seconds")}


def benchmark_mfeat():
    base_options = {
        "model": "confu",
        "label": "label",
        "split": "split",
        "signal": ["fou", "zer", "mor"],
    }
    summary = {}
    for name, weight in FUSION_WEIGHTS.items():
        options = [base_options | {"fusion_weight": weight, "seed": seed} for seed in range(5)]
        runs = [
            train_and_evaluate(Experiment(f"mfeat-{name}-{entry['seed']}", MFEAT, entry))
            for entry in options
        ]
        values = [
            {f"r1 {key}": r1 for key, r1 in run["r1"].items()}
            | {f"linear {key}": scores["mean"] for key, scores in run["linear_probe"].items()}
            | {"predict": run["accuracy"]}
            for run in runs
        ]
        columns = {key: [entry[key] for entry in values] for key in values[0]}
        summary[name] = {key: f"{np.mean(v):.3f} ± {np.std(v):.3f}" for key, v in columns.items()}
    return summary


if __name__ == "__main__":
    cases = {
        "xor": benchmark_xor,
        "xor-short": partial(benchmark_xor, epochs=2),
        "digits": benchmark_digits,
        "digits-magnum": benchmark_digits_magnum,
        "mfeat": benchmark_mfeat,
    }
    for name in sys.argv[1:] or cases:
        print(json.dumps({name: cases[name]()}, ensure_ascii=False), flush=True)
