from unittest.mock import Mock

import pytest

from mmedge.train.methods.confu import regularization
from mmedge.train.methods.confu.settings import resolve_settings
from mmedge.train.trainer.loop import EpochRecord

# Each epoch's validation score and loss.
IMPROVING = [(0.2, 3.0), (0.3, 2.8), (0.3, 2.7), (0.3, 2.7), (0.3, 2.7)]
OVERFITTING = [(0.3, 3.0), (0.3, 3.2), (0.3, 3.4), (0.3, 3.6), (0.3, 3.8)]
SCORE_RISING = [(0.1, 3.0), (0.2, 3.2), (0.3, 3.4), (0.4, 3.6), (0.5, 3.8)]
POOR = [(0.1, 3.0)] * 5


@pytest.mark.parametrize(
    ("preset", "baseline", "regularized", "expected_fits"),
    [
        ("edge", IMPROVING, None, [("unregularized", 5)]),
        ("edge", OVERFITTING, IMPROVING, [("unregularized", 3), ("dropout", 5)]),
        ("edge", OVERFITTING, POOR, [("unregularized", 3), ("dropout", 5), ("unregularized", 5)]),
        ("edge", SCORE_RISING, POOR, [("unregularized", 5), ("dropout", 5), ("unregularized", 5)]),
        ("paper", OVERFITTING, None, [("unregularized", 5)]),
    ],
)
def test_dropout_is_kept_only_where_validation_supports_it(
    monkeypatch, tmp_path, preset, baseline, regularized, expected_fits
):
    task, fits = Mock(), []
    task.count_distinct_validation_rows.return_value = 400
    task.model.list_neck_parameters.return_value = []
    task.is_at_chance.return_value = False

    def fit_model(model, task, config, resume_directory):
        has_dropout, history = any(model.set_dropout.call_args.args), []
        for score, loss in regularized if has_dropout else baseline:
            if not config.should_stop(history):
                metrics = {"train_loss": 0, "val_loss": loss, "val_score": score, "seconds": 0}
                history.append(EpochRecord(phase=config.phase, **metrics))
        fits.append((config.phase, len(history)))
        return history

    monkeypatch.setattr(regularization, "fit_model", fit_model)
    monkeypatch.setattr(regularization, "get_trained_weights", Mock())
    history = regularization.fit_best_candidate(task, resolve_settings(preset, {}), {}, tmp_path)
    assert fits == expected_fits and history[-1].phase == expected_fits[-1][0]
