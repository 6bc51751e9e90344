"""Interleaved timing of several contenders."""

import statistics
import time

import numpy as np

ROUND_COUNT = 5


def time_call(function, rows):
    start_time = time.perf_counter()
    function(rows)
    return time.perf_counter() - start_time


def measure_latencies(contenders, batches, round_seconds):
    """In ms. In each round, every contender runs its next batches for `round_seconds`."""
    rounds_by_name = {name: [] for name in contenders}
    for _ in range(ROUND_COUNT):
        for name, contender in contenders.items():
            call_count, durations = sum(map(len, rounds_by_name[name])), []
            while sum(durations) < round_seconds:
                durations.append(
                    time_call(
                        contender, batches[name][(call_count + len(durations)) % len(batches[name])]
                    )
                )
            rounds_by_name[name].append([1000 * duration for duration in durations])
    metrics = {}
    for name, rounds in rounds_by_name.items():
        means, all_latencies = [*map(statistics.fmean, rounds)], np.concatenate(rounds)
        metrics[name] = {"ms": statistics.median(means), "range": [min(means), max(means)]}
        metrics[name] |= {f"p{p}_ms": float(np.percentile(all_latencies, p)) for p in (50, 99)}
    return metrics


def measure_throughputs(contenders, rows):
    throughputs = {name: [] for name in contenders}
    for _ in range(ROUND_COUNT):
        for name, contender in contenders.items():
            throughputs[name].append(len(rows) / time_call(contender, rows))
    return {
        name: {"rows_per_s": statistics.median(values), "range": [min(values), max(values)]}
        for name, values in throughputs.items()
    }
