"""`mmedge serve` compared with a plain FastAPI route and offline `predict`, on distinct reviews.

python -m benchmarks.cpu.serving [tabular] [quick] [budget] [exact] [fairness] [soak]

The clients run on the same cores as the server. Contenders are warmed up and interleaved.
"""

import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import cycle, islice, repeat
from pathlib import Path

import numpy as np
import psutil

import mmedge
from benchmarks.support.http_clients import encode_requests, run_load_test
from benchmarks.support.public_data import SHORT_REVIEWS, TABULAR_REVIEWS, read_reviews
from benchmarks.support.timing import ROUND_COUNT, time_call

CLIENT_COUNT, SECONDS = 32, 2
BUNDLES = {
    "tabular": TABULAR_REVIEWS.get_bundle,
    "quick": SHORT_REVIEWS.get_first_pass_bundle,
    "budget": SHORT_REVIEWS.get_budgeted_bundle,
    "exact": SHORT_REVIEWS.get_bundle,
}


@contextmanager
def start_server(bundle, *arguments, ready):
    """Yields the port and process. `ready` is a log message and how many times to wait for it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", *map(str, arguments), "--port", str(port)]
    settings = {"env": os.environ | {"BUNDLE": str(bundle)}, "cwd": Path(__file__).parents[2]}
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, **settings) as process:
        try:
            ready_message, ready_count = ready
            assert (
                len(
                    list(
                        islice(
                            (line for line in process.stderr if ready_message in line), ready_count
                        )
                    )
                )
                == ready_count
            )
            time.sleep(0.5)
            yield port, process
        finally:
            process.terminate()


def start_mmedge_server(bundle):
    return start_server(bundle, "mmedge", "serve", bundle, "--device", "cpu", ready=("Ready", 1))


def start_fastapi_server(bundle, worker_count):
    arguments = (
        "benchmarks.baselines.runtimes.fastapi_server:app",
        "--no-access-log",
        "--workers",
        worker_count,
    )
    return start_server(bundle, "uvicorn", *arguments, ready=("startup complete", worker_count))


def load_rows(model):
    frame = read_reviews().sample(frac=1, random_state=0)
    return frame[[column.name for column in model.spec.columns]].to_dict("records")


def build_tensor_request(row):
    inputs = ({"name": n, "datatype": "BYTES", "shape": [1], "data": [v]} for n, v in row.items())
    return {"inputs": list(inputs)}


def summarize(values):
    return {"median": statistics.median(values), "range": [min(values), max(values)]}


def compare_servers(bundle):
    model = mmedge.load(bundle, device="cpu")
    rows, path = load_rows(model), f"/v2/models/{bundle.stem}"
    single_rows = [[row] for row in rows]
    with ExitStack() as stack:
        mmedge_port, one_worker_port, two_worker_port = (
            stack.enter_context(entry)[0]
            for entry in (
                start_mmedge_server(bundle),
                start_fastapi_server(bundle, 1),
                start_fastapi_server(bundle, 2),
            )
        )
        contenders = {
            "mmedge, rows": (mmedge_port, encode_requests(f"{path}/predict", single_rows)),
            "mmedge, tensors": (
                mmedge_port,
                encode_requests(f"{path}/infer", map(build_tensor_request, rows)),
            ),
            "FastAPI, threads": (one_worker_port, encode_requests("/threads", single_rows)),
            "FastAPI, async": (one_worker_port, encode_requests("/async", single_rows)),
            "FastAPI, async, 2 workers": (two_worker_port, encode_requests("/async", single_rows)),
        }
        for contender in contenders.values():
            run_load_test(*contender, CLIENT_COUNT, 1)
        model.predict(rows[:256])
        row_count = min(len(rows), int(SECONDS * 512 / time_call(model.predict, rows[:512])))
        throughputs, stream = {name: [] for name in (*contenders, "offline")}, cycle(rows)
        for _ in range(ROUND_COUNT):
            for name, contender in contenders.items():
                throughputs[name].append(run_load_test(*contender, CLIENT_COUNT, SECONDS)[0])
            throughputs["offline"].append(
                row_count / time_call(model.predict, list(islice(stream, row_count)))
            )
        latencies = {"Python": [], "mmedge, rows": [], "mmedge, tensors": []}
        for _ in range(
            ROUND_COUNT
        ):  # The same rows for each contender, since their lengths differ.
            for name, route, build_body in (
                ("rows", "predict", dict),
                ("tensors", "infer", build_tensor_request),
            ):
                encoded_requests = islice(
                    encode_requests(f"{path}/{route}", map(build_body, rows[:100])), 100
                )
                latencies[f"mmedge, {name}"] += run_load_test(mmedge_port, encoded_requests, 1, 60)[
                    1
                ]
            latencies["Python"] += [
                time_call(model.predict, single_row) for single_row in single_rows[:100]
            ]
    return {
        "rows_per_s": {name: summarize(entry) for name, entry in throughputs.items()},
        "single_request_p50_ms": {
            name: 1000 * np.median(entry) for name, entry in latencies.items()
        },
    }


def time_request(port, path, body=None):
    """The status and the seconds of one request, on a new connection."""
    start_time = time.perf_counter()
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        (response := connection.getresponse()).read()
    return response.status, time.perf_counter() - start_time


def probe_until_done(future, port, path, bodies):
    """Sends requests in sequence, at random intervals, and summarizes their latencies."""
    results, rng = [], np.random.default_rng(0)
    while not future.done():
        results.append(time_request(port, path, next(bodies)))
        time.sleep(rng.uniform(0, 0.05))
    statuses, seconds = zip(*results, strict=True)
    latencies = zip(("p50", "p99", "max"), np.percentile(seconds, [50, 99, 100]), strict=True)
    return {"statuses": Counter(statuses)} | {f"{k}_ms": round(1000 * v) for k, v in latencies}


def measure_fairness(bundle, request_count=2):
    """One-row requests beside 2,000-row ones, and health checks beside a 60 MB body."""
    rows, path = load_rows(mmedge.load(bundle, device="cpu")), f"/v2/models/{bundle.stem}/predict"
    large_bodies = [json.dumps(rows[i * 2000 : (i + 1) * 2000]) for i in range(request_count)]
    largest_body = json.dumps(rows[0] | {"unread": [0.12345] * 6_500_000}).encode()
    with start_mmedge_server(bundle) as (port, _), ThreadPoolExecutor(1) as pool:

        def measure_throughput():
            statuses, seconds = zip(
                *(time_request(port, path, b) for b in large_bodies), strict=True
            )
            assert set(statuses) == {200}
            return round(2000 * request_count / sum(seconds))

        throughput_alone, stream = measure_throughput(), pool.submit(measure_throughput)
        one_row = probe_until_done(stream, port, path, map(json.dumps, cycle(rows[::-1])))
        upload = pool.submit(lambda: [time_request(port, path, largest_body) for _ in range(3)])
        health = probe_until_done(upload, port, "/v2/health/ready", repeat(None))
        assert {status for status, _ in upload.result()} == {200}
    throughputs = {"alone": throughput_alone, "beside_one_row": stream.result()}
    return {"one_row": one_row, "large_rows_per_s": throughputs, "health": health}


def run_soak_test(minutes=10):
    """The server's memory in MB after each minute, under requests of 1 to 8 rows."""
    bundle, rng = BUNDLES["quick"](), np.random.default_rng(0)
    rows = load_rows(mmedge.load(bundle, device="cpu"))
    bodies = (rows[offset : offset + rng.integers(1, 9)] for offset in range(len(rows)))
    stream = encode_requests(f"/v2/models/{bundle.stem}/predict", bodies)
    memory = []
    response_count = 0
    with start_mmedge_server(bundle) as (port, process):
        for _ in range(minutes):
            response_count += len(run_load_test(port, stream, CLIENT_COUNT, 60)[1])
            memory.append(round(process.memory_info().rss / 2**20))
    return {"requests": response_count, "mb_by_minute": memory}


if __name__ == "__main__":
    scenarios = {"fairness": lambda: measure_fairness(BUNDLES["exact"]()), "soak": run_soak_test}
    for name in sys.argv[1:] or [*BUNDLES, *scenarios]:
        metrics = scenarios[name]() if name in scenarios else compare_servers(BUNDLES[name]())
        print(json.dumps({name: metrics}), flush=True)
