"""Each unusual table through Python, the server and the command, compared with its stages' time.

python -m benchmarks.cpu.breadth [CASE ...]

The stages are timed alone, on preprocessed arrays.
"""

import base64
import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import mmedge
from benchmarks.cpu.serving import start_mmedge_server
from benchmarks.support.http_clients import encode_requests, run_load_test
from benchmarks.support.public_data import WORK_DIRECTORY
from benchmarks.support.synthetic_tables import CASES
from benchmarks.support.timing import time_call
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.tables.columns import MEDIA_KINDS

MAX_REQUEST_BYTES = 30 << 20


def record_stage_replay(model, rows):
    """Record each stage's inputs in one call. Returns a function that runs only the stages."""
    backend, calls = model.pipeline.backend, []

    def wrap_stage(stage):
        return lambda inputs: calls.append((stage, inputs)) or stage(inputs)

    stages = {name: wrap_stage(stage) for name, stage in backend.stages.items()}
    recording_pipeline = Pipeline(model.spec, model.directory, replace(backend, stages=stages))
    mmedge.Model(model.directory, recording_pipeline).predict(rows)
    return lambda _: [stage(inputs) for stage, inputs in calls]


def build_request_bodies(model, rows):
    """As few requests as the server's limits allow, with the media files inlined."""
    media_columns = [column.name for column in model.spec.columns if column.kind in MEDIA_KINDS]
    rows = [
        r | {n: base64.b64encode(Path(r[n]).read_bytes()).decode() for n in media_columns}
        for r in rows
    ]
    rows_per_request = min(256, MAX_REQUEST_BYTES // len(json.dumps(rows[0])))
    return [
        rows[offset : offset + rows_per_request] for offset in range(0, len(rows), rows_per_request)
    ]


def time_command(*arguments):
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "mmedge", *arguments], check=True, capture_output=True)
    return time.perf_counter() - start_time


def run_case(name, case):
    bundle, metrics = case.build_bundle(name)
    model, frame = mmedge.load(bundle, device="cpu"), case.generate_frame(case.max_rows)
    table, path = WORK_DIRECTORY / "rows.csv", f"/v2/models/{name}/predict"
    with start_mmedge_server(bundle) as (port, _):

        def run_server_load(request_bodies, client_count):
            encoded_requests = encode_requests(path, request_bodies)
            return run_load_test(
                port, iter([next(encoded_requests) for _ in request_bodies]), client_count, 3600
            )

        rows = frame[:100].to_dict("records")
        call_count = min(100, max(5, int(1 / time_call(model.predict, rows[:1]))))
        single_rows, latencies = [[row] for row in rows[:call_count]], {"stages": [], "python": []}
        replay_stages = record_stage_replay(model, single_rows[0])
        for single_row in single_rows:
            latencies["stages"].append(time_call(replay_stages, None))
            latencies["python"].append(time_call(model.predict, single_row))
        latencies["server"] = run_server_load(
            [build_request_bodies(model, single_row)[0] for single_row in single_rows], 1
        )[1]
        frame[:1].to_csv(table, index=False)
        latencies["command"] = [time_command("predict", bundle, table) for _ in range(3)]
        metrics["1 row, ms"] = {
            interface: 1000 * median(values) for interface, values in latencies.items()
        }
        for size in sorted({min(1000, case.max_rows), case.max_rows}):
            rows = frame[:size].to_dict("records")
            replayed_count = min(size, 256 if call_count == 100 else 32)
            request_bodies = build_request_bodies(model, rows)
            frame[:size].to_csv(table, index=False)
            replay_stages = record_stage_replay(model, rows[:replayed_count])
            round_count = 3 if call_count == 100 else 1
            metrics[f"{size} rows, per s"] = {
                "stages": replayed_count
                / min(time_call(replay_stages, None) for _ in range(round_count)),
                "python": size / time_call(model.predict, rows),
                "server": run_server_load(request_bodies, 2)[0] * size / len(request_bodies),
                "command": size / time_command("predict", bundle, table),
            }
    return metrics


def round_metrics(metrics):
    if isinstance(metrics, dict):
        return {name: round_metrics(value) for name, value in metrics.items()}
    return float(f"{metrics:.3g}")


if __name__ == "__main__":
    print(
        json.dumps(round_metrics({"--help, s": median(time_command("--help") for _ in range(5))}))
    )
    for name in sys.argv[1:] or CASES:
        print(json.dumps({name: round_metrics(run_case(name, CASES[name]))}), flush=True)
