import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import mmedge
from mmedge.runtime.errors import UsageError


def test_the_page_has_the_figures_of_json_and_follows_the_rules_of_outputs(
    cli, bundle, model, parcels, tmp_path
):
    page = tmp_path / "page.html"
    metrics = json.loads(cli("evaluate", bundle, parcels, "--json", "--html", page).stdout)
    html = page.read_text(encoding="utf-8")
    assert f"<strong>{metrics['score']:.4f}</strong>" in html and str(parcels.parent) not in html
    assert all(f"<td>{metrics[name]:.4f}</td>" in html for name in ("f1", "auroc", "log_loss"))
    for path, message in (page, "pass --overwrite"), (tmp_path / "absent" / "p.html", "Create it"):
        with pytest.raises(mmedge.MmedgeError, match=message):
            model.evaluate(parcels, html=path)
    for path in (parcels, bundle / "page.html"):
        with pytest.raises(mmedge.MmedgeError, match="own input"):
            model.evaluate(parcels, html=path, overwrite=True)
    page.write_text("previous")
    assert model.evaluate(parcels, html=page, overwrite=True) == metrics
    assert page.read_text(encoding="utf-8") == html and list(tmp_path.iterdir()) == [page]


def test_a_mistake_shows_its_row_after_rows_that_failed(model, rows, tmp_path):
    rows = rows[:8]
    rows[0]["photo"], rows[1]["route"] = "absent.jpg", ""
    rows[5] |= {"route": "by pigeon", "note": "the sixth row"}
    model.evaluate(rows, part="all", html=tmp_path / "page.html")
    cards = (tmp_path / "page.html").read_text(encoding="utf-8").split("<article>")
    (card,) = (card for card in cards if "Row 6<" in card)
    assert all(text in card for text in ("by pigeon", "the sixth row", "data:image/jpeg"))


def test_confu_reports_on_its_head_or_on_zero_shot_classes(confu_bundle, birds, tmp_path):
    model, page = mmedge.load(confu_bundle, device="cpu"), tmp_path / "page.html"
    rows = pq.read_table(birds)
    # With one row of each class, there is no linear probe to fit.
    rows = rows.take(np.unique(rows["kind"], return_index=True)[1][:4])
    for classes in (None, rows["kind"].to_pylist()):
        metrics = model.evaluate(rows, part="all", classes=classes, html=page, overwrite=True)
        html = page.read_text(encoding="utf-8")
        assert f"<strong>{metrics['score']:.4f}</strong>" in html
        assert ("zero-shot" in html) == bool(classes)
    with pytest.raises(UsageError, match="no selected row has a label"):
        model.evaluate(rows.drop_columns("kind"), part="all", html=page, overwrite=True)
    model.spec = model.spec.model_copy(update={"label": None})
    with pytest.raises(UsageError, match="trained without --label"):
        model.evaluate(rows, html=page, overwrite=True)
