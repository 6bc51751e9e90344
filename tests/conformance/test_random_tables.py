"""Seeded random tables with extreme values, missing cells and unusual column names."""

from datetime import date, timedelta

import numpy as np
import pytest

import mmedge
from tests.support.birds import encode_audio, encode_png, synthesize_tone
from tests.support.predictions import compute_match_rate, get_probabilities

# Several collide with the names of mmedge's tensors, files and output columns.
COLUMN_NAMES = [
    *("weight", "bias", "vector", "head", "tabular", "fused"),
    *("../a", "é 字", "a+b", "error"),
]


def generate_table(rng, column_kinds, row_count):
    """Returns the rows, the training options that give each column's kind, and the classes."""
    generators = {
        "number": lambda: rng.choice([rng.normal() * 10.0 ** rng.integers(-9, 30), np.inf, 0.0]),
        "constant": lambda: 7,
        "category": lambda: rng.choice(["a", "B ", "00123", "=1", "字"]).item(),
        "date": lambda: date(1900, 1, 1) + timedelta(int(rng.integers(80_000))),
        "text": lambda: " ".join(rng.choice(["dog", "NA", "[SEP]", "😀"], rng.integers(1, 90))),
        "image": lambda: encode_png(
            rng.integers(256, size=(*rng.integers(1, 50, 2), 3), dtype=np.uint8)
        ),
        "audio": lambda: encode_audio(
            synthesize_tone(rng.uniform(200, 900), rng.uniform(0.002, 0.3))
        ),
        "signal": lambda: rng.normal(size=(rng.integers(1, 40), 2)).tolist(),
    }
    columns = dict(zip(rng.permutation(COLUMN_NAMES).tolist(), column_kinds, strict=False))
    classes = [[0, 1, 5], ["1.0", "x,y", "P"], [True, False]][rng.integers(3)]
    rows = [
        {name: None if rng.random() < 0.2 else generators[kind]() for name, kind in columns.items()}
        | {"y": classes[rng.integers(len(classes))]}
        for _ in range(row_count)
    ]
    options = {}
    for name, kind in columns.items():
        options.setdefault("number" if kind == "constant" else kind, []).append(name)
    return rows, options, classes


@pytest.mark.parametrize(
    ("seed", "method", "column_kinds"),
    [
        (0, "magnum", "number constant category date text signal"),
        (1, "magnum", "constant"),
        (2, "gfun", "text text"),
        (3, "confu", "category audio number"),
    ],
)
def test_any_table_that_trains_also_exports_and_predicts(
    seed, method, column_kinds, encoder, tmp_path
):
    rng = np.random.default_rng(seed)
    rows, options, classes = generate_table(rng, column_kinds.split(), 70)
    options |= {"text_encoder": encoder("bert")} if "text" in options else {}
    if method == "gfun":
        rows = [row | {"lang": rng.choice(["en", "EL", ""]).item()} for row in rows]
        options["language"] = "lang"
    checkpoint = mmedge.train_model(
        rows[:50], tmp_path / "c", model=method, label="y", epochs=1, **options
    )
    bundle = mmedge.export_bundle(checkpoint, tmp_path / "b", data=rows[:50], target="cpu")
    actual = mmedge.load(bundle).predict(rows)
    assert actual["error"].null_count == 70
    assert set(actual["prediction"].to_pylist()) <= set(classes)
    np.testing.assert_allclose(get_probabilities(actual).sum(axis=1), 1, atol=1e-5)
    assert compute_match_rate(actual, mmedge.load(checkpoint).predict(rows)) >= 0.98
    assert not any("字" in path.name or "+" in path.name for path in bundle.iterdir())
