"""The public tables, and checkpoints and bundles made from them in a work directory."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pandas
from sklearn.metrics import accuracy_score, balanced_accuracy_score

import mmedge
from mmedge.runtime.bundle.directory import MANIFEST_FILE
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.bundle.record import write_record

DATA_DIRECTORY = Path(os.environ.get("MMEDGE_DATA", Path(__file__).parents[3] / "shared" / "data"))
REVIEWS = DATA_DIRECTORY / "clothing-reviews" / "reviews.csv.gz"
EMOJI = DATA_DIRECTORY / "emoji-13lang" / "emoji.csv.gz"
DIGITS = DATA_DIRECTORY / "av-digits" / "digits.parquet"
MFEAT = DATA_DIRECTORY / "mfeat" / "mfeat.parquet"
LOW_RESOURCE = ["et", "es", "el", "hr", "lv", "ro", "sl"]
GFUN = {"model": "gfun", "label": "label", "language": "lang", "split": "split"}
WORK_DIRECTORY = Path(
    os.environ.get("MMEDGE_WORK", Path(__file__).parents[2] / "build" / "benchmarks")
)


@dataclass
class Experiment:
    """A table and its training options. Artifacts in the work directory are reused."""

    name: str
    table: object
    options: dict

    def get_checkpoint(self):
        WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
        path = WORK_DIRECTORY / f"{self.name}.ckpt"
        if not path.exists():
            mmedge.train_model(self.table, path, device="cpu", resume=True, **self.options)
        return path

    def get_bundle(self, kind="bundle", **options):
        path = WORK_DIRECTORY / f"{self.name}.{kind}"
        if not path.exists():
            mmedge.export_bundle(
                self.get_checkpoint(), path, data=self.table, device="cpu", **options
            )
        return path

    def get_budgeted_bundle(self):
        return self.get_bundle("budget", max_drop=1, target="cpu")

    def get_first_pass_bundle(self):
        """The budgeted bundle's first pass alone: less accurate, but quick for long runs."""
        path = WORK_DIRECTORY / f"{self.name}.quick"
        if not path.exists():
            manifest = read_manifest(shutil.copytree(self.get_budgeted_bundle(), path))
            first_pass = manifest.spec.passes[0].model_copy(update={"threshold": 0.0})
            spec = manifest.spec.model_copy(update={"passes": [first_pass]})
            write_record(manifest.model_copy(update={"spec": spec}), path / MANIFEST_FILE)
        return path


RECOMMENDED = {"label": "Recommended IND", "metric": "balanced_accuracy"}
# For timing, where accuracy does not matter: one epoch of MiniLM, and the other columns alone.
SHORT_REVIEWS = Experiment(
    "reviews-short", REVIEWS, RECOMMENDED | {"ignore": "Rating", "epochs": 1}
)
TABULAR_REVIEWS = Experiment(
    "reviews-tabular", REVIEWS, RECOMMENDED | {"ignore": ["Title", "Review Text"], "epochs": 2}
)


def get_budget_metric(spec):
    """The metric of its budget. The emoji's languages are equally large, so micro equals macro."""
    return balanced_accuracy_score if spec.label.metric == "balanced_accuracy" else accuracy_score


def read_reviews():
    return pandas.read_csv(REVIEWS, dtype=str, keep_default_na=False)


def read_emoji():
    frame = pandas.read_csv(EMOJI, dtype=str, keep_default_na=False)
    return frame.assign(image=[str(EMOJI.parent / path) for path in frame["image"]])


def read_few_shot_emoji():
    """The MM-gFun paper's low-resource languages keep 3% of their training rows."""
    frame = read_emoji()
    low_resource_rows = frame[frame["lang"].isin(LOW_RESOURCE) & (frame["split"] == "train")]
    return frame.drop(low_resource_rows.groupby("lang").sample(frac=0.97, random_state=0).index)


def read_distinct_emoji():
    """Each image once, in a fixed random order."""
    return read_emoji().drop_duplicates("image").sample(frac=1, random_state=0)
