"""mmedge compared with the paper stack and hand-built deployments on a GPU: `make bench-gpu`.

It needs no network and no weights. The JSON file is rewritten after each case, and lists the
cases that failed or ran out of time. `--device cpu --small` checks the code anywhere.
"""

import argparse
import gc
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import lru_cache, partial
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

from mmedge import MmedgeError
from mmedge.runtime.system.atomic_files import atomic_write

METHODS = "magnum", "gfun", "confu"
BACKENDS = "tensorrt", "onnxruntime"


def build_cases(options, work_directory, results):
    """By name, a function that measures each case, in order of importance."""
    import torch

    from mmedge.runtime.backends.selection import get_backend_error
    from mmedge.train.torch_backend.devices import resolve_device

    device = resolve_device(options.device)  # It can fail, and the peers' imports are slow.

    from benchmarks.gpu import compressor, models
    from benchmarks.gpu.comparison import MethodComparison

    size = models.SMALL if options.small else models.FULL
    backend_errors = dict.fromkeys(options.skip, "It was skipped.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        backend_errors = {
            name: get_backend_error(name, "gpu", device.index) for name in BACKENDS
        } | backend_errors
    else:
        backend_errors["tensorrt"] = "It needs a GPU."
    results |= {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "versions": {name: version(name) for name in ("torch", "transformers", "torch-geometric")},
        "size": vars(size),
        "backends_left_out": {name: str(error) for name, error in backend_errors.items() if error},
    }
    models.save_encoders(work_directory, size)
    rows = models.write_rows(work_directory, size)
    installed = [name for name in BACKENDS if not backend_errors.get(name)]

    @lru_cache(1)
    def get_comparison(list_method_cases):
        return MethodComparison(list_method_cases, rows, work_directory, size, device, installed)

    def measure_method(list_method_cases, batch_size):
        comparison = get_comparison(list_method_cases)
        gc.collect()  # Now, and not while a peer's graph is being captured.
        with torch.no_grad():
            metrics = comparison.measure(batch_size)
        results["failed"] |= {
            f"{list_method_cases}, {contender}": error
            for contender, error in comparison.failed.items()
        }
        return metrics | {"rows_that_reach_each_pass_of_the_plan": comparison.pass_shares}

    def list_method_cases(name):
        return {f"{name}, batch {b}": partial(measure_method, name, b) for b in size.batches}

    measure = torch.no_grad()(compressor.measure_compressor)
    compressor_cases = {
        f"compressor, {nodes} nodes, batch {b}": partial(
            measure, device, b, nodes, size.seconds / 20
        )
        for nodes in ((9, 33) if options.small else (9, 12, 2, 32, 33, 64, 256))
        for b in ((1, 4) if options.small else (1, 32, 256))
    }
    return (
        list_method_cases("magnum")
        | compressor_cases
        | list_method_cases("gfun")
        | list_method_cases("confu")
    )


def run_cases(options, work_directory):
    os.setpgrp()  # So that its workers can be stopped with it.
    os.environ |= {"HF_HUB_OFFLINE": "1", "MMEDGE_CACHE": str(work_directory / "cache")}
    results, start_time = {"failed": {}, "parts": {}}, time.monotonic()
    try:
        cases = build_cases(options, work_directory, results)
    except MmedgeError as error:
        sys.exit(str(error))
    pending = [name for name in cases if name.startswith(tuple(options.only or [""]))]

    def save_results():
        results.update(not_reached=pending, seconds=time.monotonic() - start_time)
        with atomic_write(options.output) as file:
            file.write_text(json.dumps(results, indent=1))

    save_results()
    while pending:
        print(f"{time.monotonic() - start_time:.0f} s: {pending[0]}", file=sys.stderr, flush=True)
        try:
            results["parts"][pending[0]] = cases[pending[0]]()
        except Exception:
            results["failed"][pending[0]] = traceback.format_exc()
        del pending[0]
        save_results()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny models, and short timings")
    parser.add_argument("--only", action="append", choices=[*METHODS, "compressor"])
    parser.add_argument("--skip", action="append", choices=BACKENDS, default=[])
    parser.add_argument("--minutes", type=float, default=7.8, help="the time limit")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/bench-gpu.json"))
    options = parser.parse_args()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as work_directory:
        # In its own process, since nothing else can interrupt a compiler or TensorRT's builder.
        process = get_context("spawn").Process(
            None, run_cases, args=(options, Path(work_directory))
        )
        process.start()
        try:
            process.join(60 * options.minutes)
            exit_code = process.exitcode  # None while it runs.
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
    if not options.output.exists():
        sys.exit("Nothing was measured.")
    results = json.loads(options.output.read_text())
    print(f"Wrote {options.output}, with {len(results['parts'])} parts.")
    for name, error in results["failed"].items():
        print(f"Failed: {name}. {error.strip().splitlines()[-1]}")
    if results["not_reached"]:
        print(f"Not reached: {'; '.join(results['not_reached'])}. Try --minutes or --only.")
    sys.exit(bool(results["failed"] or exit_code or not results["parts"]))


if __name__ == "__main__":
    main()
