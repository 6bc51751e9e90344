"""MM-gFun's top-1 on the emoji's test rows, compared with each of its views.

python -m benchmarks.cpu.languages [all] [few-shot] [unseen]
"""

import json
import sys
import time

import mmedge
from benchmarks.support.public_data import (
    EMOJI,
    GFUN,
    LOW_RESOURCE,
    Experiment,
    read_emoji,
    read_few_shot_emoji,
)
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.evaluation.evaluate import evaluate_model
from mmedge.runtime.tables.table_reader import ReadOptions

UNSEEN_LANGUAGE = "el"  # It shares its alphabet with none of the others.


def load_case(name):
    """The training table, and the languages to score."""
    frame = read_emoji()
    if name == "few-shot":
        return read_few_shot_emoji(), LOW_RESOURCE
    if name == "unseen":
        return frame[frame["lang"] != UNSEEN_LANGUAGE], [UNSEEN_LANGUAGE]
    return EMOJI, list(frame["lang"].unique())


def run_case(name):
    table, languages = load_case(name)
    run, start_time = Experiment(f"gfun-{name}", table, GFUN), time.perf_counter()
    checkpoint = run.get_checkpoint()
    seconds = time.perf_counter() - start_time
    test = read_emoji()[lambda f: (f["split"] == "test") & f["lang"].isin(languages)]
    scores = evaluate_model(mmedge.load(checkpoint, device="cpu"), test, ReadOptions(), "all")
    metrics = {key: scores[key] for key in ("rows", "micro", "macro", "micro_top5")}
    metrics["views"] = {
        view: view_scores["accuracy"] for view, view_scores in scores["views"].items()
    }
    metrics["training_seconds"] = round(seconds) or "reused"
    if name == "all":
        metrics["verification"] = list(map(str, read_manifest(run.get_bundle()).verification))
    return metrics


if __name__ == "__main__":
    for name in sys.argv[1:] or ("all", "few-shot", "unseen"):
        print(json.dumps({name: run_case(name)}), flush=True)
