import numpy as np

from mmedge.runtime.html.plots import build_linear_axis, build_log_axis


def test_an_axis_covers_values_of_any_magnitude_with_few_short_and_distinct_labels():
    rng = np.random.default_rng(0)
    for _ in range(500):
        center = rng.choice([-1, 0, 1]) * 10 ** rng.uniform(-9, 12)
        spread = rng.choice([0, 1, 1, 1]) * (abs(center) or 1) * 10 ** rng.uniform(-9, 3)
        linear_values = (center + spread * rng.normal(size=2)).tolist()
        log_values = (10 ** rng.uniform(-12, 18, 2)).tolist()
        for build_axis, values in (build_linear_axis, linear_values), (build_log_axis, log_values):
            axis = build_axis("x", values)
            labels = [*map(axis.format_tick, axis.ticks)]
            assert 2 <= len(set(labels)) == len(labels) <= 10 and max(map(len, labels)) <= 11
            assert all(-1e-6 <= axis.normalize(value) <= 1 + 1e-6 for value in values)
