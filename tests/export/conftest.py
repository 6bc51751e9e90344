from functools import partial

import pytest

import mmedge


@pytest.fixture
def text_rows(rows):
    return [{"note": row["note"], "route": row["route"]} for row in rows[:80]]


@pytest.fixture
def text_checkpoint(build_once, text_rows, encoder):
    """MAGNUM on one text column, with an encoder of one layer."""
    options = {"label": "route", "text": "note", "text_encoder": encoder("bert-shallow")}
    train = partial(mmedge.train_model, text_rows, epochs=1, device="cpu", **options)
    return build_once("parcels/text.ckpt", train)
