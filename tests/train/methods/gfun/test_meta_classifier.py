import numpy as np
import torch

import mmedge
from mmedge.runtime.tasks.classification import ClassificationTask
from mmedge.train.methods.gfun.meta_classifier import MetaClassifier
from mmedge.train.methods.gfun.settings import resolve_settings
from mmedge.train.tasks import create_task_loss


def test_the_paper_preset_classifies_the_plain_mean_of_the_present_views():
    settings = resolve_settings("paper", {})
    loss = create_task_loss(ClassificationTask(column="y", classes=list("abc"), weights=[1] * 3))
    head = MetaClassifier(["text", "image"], loss, settings.policy, settings.weighs_views)
    posteriors = torch.tensor([[0.8, 0.1, 0.1], [0.0, 0.7, 0.3]]).expand(3, 2, 3)
    logits = head.compute_logits(posteriors, torch.tensor([[1.0, 1], [1, 0], [0, 0]]))
    expected = [[0.4, 0.4, 0.2], [0.8, 0.1, 0.1], [1 / 3] * 3]
    np.testing.assert_allclose(logits.softmax(1).detach(), expected, atol=1e-3)
    assert settings.view_dropout == 0


def test_training_warns_if_no_view_is_informative(tmp_path, capfd):
    rows = [{"text": f"the same text {i // 2}", "lang": "en", "y": "ab"[i % 2]} for i in range(80)]
    options = {"model": "gfun", "view": "tfidf", "text": "text", "language": "lang", "epochs": 1}
    mmedge.train_model(rows, tmp_path / "m", label="y", **options)
    assert "no better than a constant" in capfd.readouterr().err
