"""Time and memory as the work grows.

python -m benchmarks.cpu.memory [predict] [train] [threads]
"""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import mmedge
from benchmarks.support.public_data import SHORT_REVIEWS, read_reviews

# A child's ru_maxrss starts from its parent's, so the command reports its own peak memory.
COMMAND = """
import atexit, re
from mmedge.commands.main import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()
"""


def measure_command(*arguments):
    start_time = time.perf_counter()
    kilobytes = int(subprocess.check_output([sys.executable, "-c", COMMAND, *map(str, arguments)]))
    return {
        "seconds": round(time.perf_counter() - start_time, 1),
        "peak_mb": round(kilobytes / 1024),
    }


def benchmark_predict(directory):
    """The reviews, once and repeated ten times. Texts are deduplicated only within a batch."""
    frame = read_reviews()
    for repeat_count in (1, 10):
        table, output = directory / f"{repeat_count}.csv", directory / f"{repeat_count}.out.csv"
        frame.iloc[np.tile(frame.index, repeat_count)].to_csv(table, index=False)
        arguments = SHORT_REVIEWS.get_first_pass_bundle(), table, "-o", output, "--device", "cpu"
        yield {"rows": repeat_count * len(frame)} | measure_command("predict", *arguments)


def benchmark_train(directory):
    """One epoch on different JPEGs of noise, which would take 0.4 MB each when decoded."""
    rng = np.random.default_rng(0)
    for image_count in (400, 4000):
        for i in range(image_count):
            noise = rng.integers(256, size=(300, 440, 3), dtype=np.uint8)
            Image.fromarray(noise).save(directory / f"{i}.jpg")
        table = directory / f"{image_count}.csv"
        table.write_text("image,y\n" + "".join(f"{i}.jpg,{i % 2}\n" for i in range(image_count)))
        options = "--label", "y", "--epochs", 1, "--image-size", 28, "--device", "cpu"
        metrics = measure_command("train", table, "-o", directory / f"{image_count}.ckpt", *options)
        size = sum(file.stat().st_size for file in directory.glob("*.jpg"))
        yield {"images": image_count, "files_mb": size >> 20} | metrics


def benchmark_threads(directory):
    """16 threads make 100,000 calls of 1 to 3 rows, from 4,000 reviews of random lengths."""
    model = mmedge.load(SHORT_REVIEWS.get_first_pass_bundle(), device="cpu")
    rng = np.random.default_rng(0)
    rows = read_reviews()[:4000].to_dict("records")
    for row in rows:
        row["Review Text"] = row["Review Text"][: int(500 ** rng.random())]
    expected = model.predict(rows)["p_1"].to_numpy()

    def compute_error(row_indices):
        actual = model.predict([rows[i] for i in row_indices])["p_1"].to_numpy()
        return np.abs(actual - expected[row_indices]).max()

    with ThreadPoolExecutor(16) as pool:
        for tenth in range(1, 11):
            calls = [rng.integers(len(rows), size=rng.integers(1, 4)) for _ in range(10_000)]
            max_error = max(pool.map(compute_error, calls))
            memory = psutil.Process().memory_info().rss >> 20
            yield {"calls": 10_000 * tenth, "max_error": float(max_error), "mb": memory}


if __name__ == "__main__":
    cases = {"predict": benchmark_predict, "train": benchmark_train, "threads": benchmark_threads}
    for name in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as temp_directory:
            for metrics in cases[name](Path(temp_directory)):
                print(json.dumps({name: metrics}), flush=True)
