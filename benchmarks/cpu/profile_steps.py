"""Whether a profile's steps add up to the end-to-end time.

python -m benchmarks.cpu.profile_steps
"""

import json
import subprocess
import sys

from benchmarks.support.public_data import REVIEWS, SHORT_REVIEWS, TABULAR_REVIEWS, WORK_DIRECTORY
from benchmarks.support.synthetic_tables import CASES


def measure_step_coverage(bundle, table, *batch_sizes):
    options = [argument for size in batch_sizes for argument in ("--batch-size", str(size))]
    command = [sys.executable, "-m", "mmedge", "profile", bundle, table, *options]
    profile = json.loads(subprocess.check_output([*command, "--json", "--score-rows", "0"]))
    return {b["batch_size"]: round(b["steps_ms"] / b["mean_ms"], 3) for b in profile["batches"]}


if __name__ == "__main__":
    for bundle in (TABULAR_REVIEWS.get_bundle(), SHORT_REVIEWS.get_budgeted_bundle()):
        print(bundle.name, measure_step_coverage(bundle, REVIEWS, 1, 8, 32, 256), flush=True)
    for name in ("photos", "confu-audio"):
        CASES[name].generate_frame(16).to_csv(WORK_DIRECTORY / "rows.csv", index=False)
        print(
            name,
            measure_step_coverage(
                CASES[name].build_bundle(name)[0], WORK_DIRECTORY / "rows.csv", 1, 8
            ),
            flush=True,
        )
