"""Whether `--max-drop 1` holds on 10,000 rows that neither training nor export saw.

python -m benchmarks.cpu.budget [CASE ...] [--seeds 0 1 2 3 4]

Each seed draws its own splits and trains its own model. The exit status is 1 unless, in each case,
the mean drop is within the budget and no drop is over 1.5 times it.
"""

import argparse
import json
import sys
from statistics import fmean

import numpy as np
import pandas

import mmedge
from benchmarks.support.public_data import DATA_DIRECTORY, Experiment, read_reviews
from mmedge.runtime.bundle.loading import read_manifest

GOEMOTIONS = DATA_DIRECTORY / "goemotions" / "goemotions.csv.gz"
MAX_DROP, MAX_DROP_RATIO = 1, 1.5
ROW_COUNTS = {"unseen": 10_000, "test": 1_000, "val": 3_000, "train": 9_486}
# Short texts and three layers keep a seed to a few CPU minutes.
OPTIONS = {"split": "part", "text_encoder": "sentence-transformers/paraphrase-MiniLM-L3-v2"}
GFUN = {"model": "gfun", "language": "lang"}
MAGNUM = {"model": "magnum", "epochs": 2}
RECOMMENDED = {"label": "Recommended IND", "text": "Title", "metric": "balanced_accuracy"}
RATING = {"label": "Rating", "text": "Title", "task": "regression"}
CASES = {
    "recommended-gfun": RECOMMENDED | GFUN,
    "recommended-magnum": RECOMMENDED | MAGNUM,
    "rating-gfun": RATING | GFUN,
    "rating-magnum": RATING | MAGNUM,
    "emotions-gfun": {"label": "emotions", "text": "text"} | GFUN,
}


def read_table(options):
    is_emotions = options["label"] == "emotions"
    frame = pandas.read_csv(GOEMOTIONS) if is_emotions else read_reviews()
    frame = frame[[options["text"], options["label"]]]
    return frame.assign(lang="en") if "language" in options else frame


def prepare_experiment(name, seed):
    """Return the experiment, and the rows that are withheld from it."""
    options = OPTIONS | CASES[name] | {"seed": seed}
    frame = read_table(options).sample(sum(ROW_COUNTS.values()), random_state=seed)
    frame["part"] = np.repeat(list(ROW_COUNTS), list(ROW_COUNTS.values()))
    is_unseen = frame["part"] == "unseen"
    return Experiment(f"budget-{name}-{seed}", frame[~is_unseen], options), frame[is_unseen]


def measure_drop(name, seed):
    experiment, unseen_rows = prepare_experiment(name, seed)
    bundle = experiment.get_bundle("budget", max_drop=MAX_DROP, target="cpu")
    models = [mmedge.load(path, device="cpu") for path in (experiment.get_checkpoint(), bundle)]
    before, after = (model.evaluate(unseen_rows, part="all") for model in models)
    plan = read_manifest(bundle).budget.chosen
    return {
        "case": name,
        "seed": seed,
        "rows": after["rows"],
        "metric": after["metric"],
        "checkpoint_score": before["score"],
        "drop": float(models[0].spec.label.compute_drop(before["score"], after["score"])),
        "interval_coverage": after.get("interval_coverage"),
        "plan": str(plan or "exact"),
        **(plan.model_dump(include={"speed_up", "error"}) if plan else {}),
        "estimated_drop": plan.drop if plan else 0,
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    arguments, has_passed = parser.parse_args(), True
    for name in arguments.cases or CASES:
        drops = []
        for seed in arguments.seeds:
            result = measure_drop(name, seed)
            print(json.dumps(result), flush=True)
            drops.append(result["drop"])
        print(f"{name}: the mean drop is {fmean(drops):.2f}, and the largest {max(drops):.2f}.")
        has_passed &= fmean(drops) <= MAX_DROP and max(drops) <= MAX_DROP_RATIO * MAX_DROP
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
