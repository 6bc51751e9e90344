"""Training rows per second, compared with the paper stack.

python -m benchmarks.cpu.training [text] [images]

One epoch of MAGNUM's edge preset at batch 32, with its validation. The runs are interleaved.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch

import mmedge
from benchmarks.baselines.runtimes.paper_stack import PaperStack
from benchmarks.support.public_data import read_distinct_emoji, read_reviews
from benchmarks.support.timing import time_call
from mmedge.train.checkpoint import read_checkpoint_metadata

ROUNDS, BATCH_SIZE, VALIDATION_ROW_COUNT = 3, 32, 8


def build_table(name):
    if name == "images":
        return read_distinct_emoji()[["image"]][: 2 * BATCH_SIZE + VALIDATION_ROW_COUNT]
    frame = read_reviews().sample(12 * BATCH_SIZE + VALIDATION_ROW_COUNT, random_state=0)
    return frame[["Title", "Review Text", "Age", "Class Name"]]


def compare_training(name, directory):
    frame = build_table(name).reset_index(drop=True)
    frame = frame.assign(
        y=frame.index % 2,
        part=["val" if i < VALIDATION_ROW_COUNT else "train" for i in frame.index],
    )
    rows, throughputs = frame.to_dict("records"), {"mmedge": [], "paper stack": []}
    labels = torch.tensor(frame["y"][VALIDATION_ROW_COUNT:].tolist())
    options = {"epochs": 1, "device": "cpu"}
    for round_index in range(ROUNDS):
        trained = mmedge.train_model(
            rows, directory / str(round_index), label="y", split="part", **options
        )
        description = read_checkpoint_metadata(trained)
        throughputs["mmedge"].append(len(labels) / description.history[0].seconds)
        stack = PaperStack(trained)
        train = stack.build_trainer(description.settings.rank)
        elapsed = time_call(
            lambda batch, train=train: train(batch, labels, BATCH_SIZE), rows[VALIDATION_ROW_COUNT:]
        )
        elapsed += time_call(
            lambda batch, stack=stack: stack.predict(batch, BATCH_SIZE), rows[:VALIDATION_ROW_COUNT]
        )
        throughputs["paper stack"].append(len(labels) / elapsed)
    return {
        name: {"median": median(values), "range": [min(values), max(values)]}
        for name, values in throughputs.items()
    }


if __name__ == "__main__":
    for name in sys.argv[1:] or ("text", "images"):
        with tempfile.TemporaryDirectory() as temp_directory:
            print(json.dumps({name: compare_training(name, Path(temp_directory))}), flush=True)
