import logging

import pytest

import mmedge
from mmedge.train.methods.gfun import training
from mmedge.train.methods.gfun.probes import PROBE_CPU_SECONDS
from mmedge.train.methods.gfun.views.encoder import _CORE_FLOPS
from mmedge.train.methods.gfun.views.registry import get_view_class

MAX_TOKENS = 16
TRAINING_ROW_COUNT, VALIDATION_ROW_COUNT = 40, 20


@pytest.fixture
def train_view(tmp_path, monkeypatch):
    """A function that trains a model with one view, and returns that view."""
    views = []

    def build_and_record(branch, stages, context):
        views.append(get_view_class(branch)(branch, stages, context))
        return views[-1]

    def train(view_name, word_count=4, class_count=2, **options):
        splits = ["train"] * TRAINING_ROW_COUNT + ["val"] * VALIDATION_ROW_COUNT
        rows = [
            {
                "t": " ".join([f"{i % 4:03}"] * word_count),
                "lang": "en",
                "y": i % class_count,
                "s": split,
            }
            for i, split in enumerate(splits)
        ]
        options |= {"model": "gfun", "label": "y", "language": "lang", "split": "s", "text": "t"}
        mmedge.train_model(
            rows, tmp_path / f"model{len(views)}", view=view_name, epochs=1, device="cpu", **options
        )
        return views[-1]

    monkeypatch.setattr(training, "get_view_class", lambda branch: build_and_record)
    return train


@pytest.mark.parametrize("fine_tune", [False, True])
def test_encoder_cost_is_two_flops_per_weight_and_token(train_view, encoder, fine_tune):
    view = train_view(
        "text", text_encoder=encoder("bert"), max_tokens=MAX_TOKENS, fine_tune=fine_tune
    )
    # Two layers of width 32, each with four attention projections and an MLP of width 64.
    weight_count = 2 * (4 * 32 * 32 + 2 * 32 * 64)
    forward_pass_count = (3 if fine_tune else 1) * TRAINING_ROW_COUNT + VALIDATION_ROW_COUNT
    expected_flops = 2 * weight_count * MAX_TOKENS * forward_pass_count
    encoder_seconds = view.estimate_cost() - (0 if fine_tune else PROBE_CPU_SECONDS)
    assert encoder_seconds * _CORE_FLOPS == pytest.approx(expected_flops)


def test_tfidf_cost_grows_with_text_length_and_class_count(train_view):
    cost = train_view("tfidf", word_count=4).estimate_cost()
    assert train_view("tfidf", word_count=8).estimate_cost() == pytest.approx(cost * 31 / 15)
    assert train_view("tfidf", class_count=4).estimate_cost() > cost


def test_the_progress_message_includes_the_cost(train_view, caplog, monkeypatch):
    monkeypatch.setattr(training.log, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, training.log.name):
        train_view("word-class")
    assert "Training the word-class view (1 of 1). Estimated CPU time: 6 s." in caplog.messages
