import base64
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from mmedge.runtime.evaluation.html_report.calibration import build_calibration_section
from mmedge.runtime.evaluation.html_report.classes import build_confusion_section
from mmedge.runtime.evaluation.html_report.mistakes import build_mistake_section
from mmedge.runtime.evaluation.html_report.page import render_html
from mmedge.runtime.evaluation.html_report.precision_recall import build_precision_recall_section
from mmedge.runtime.evaluation.html_report.regression import (
    build_coverage_section,
    build_residual_section,
)
from mmedge.runtime.evaluation.html_report.slices import build_slice_section
from mmedge.runtime.tasks.target_transform import TargetTransform
from tests.support.browser import MARKUP, launch_browser, open_page
from tests.support.synthetic_reports import (
    build_report_data,
    generate_classification_rows,
    generate_multilabel_rows,
    generate_regression_rows,
)

HEBREW = "חולצות (קיץ) 2024"


def get_coordinates(series):
    return np.array([(point.x, point.y) for point in series.points])


def encode_image(size, file_format="JPEG", **options):
    Image.new("RGB", size, "red").save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


@pytest.mark.parametrize("threshold", [0.5, 0.2])
@pytest.mark.parametrize("is_multilabel", [False, True])
def test_the_curve_is_scikit_learns_and_its_ring_is_at_the_threshold(threshold, is_multilabel):
    if is_multilabel:
        rows = generate_multilabel_rows(["a"], 2000)
        is_positive = rows.targets[:, 0] > 0
    else:
        rows = generate_classification_rows(["a", "b"], 2000, positive_class=0)
        is_positive = rows.targets == 0
    rows = replace(rows, task=rows.task.override_threshold(threshold))
    curve, marker, *_ = build_precision_recall_section(build_report_data(rows)).blocks[0].series
    precisions, recalls, _ = sk.precision_recall_curve(
        is_positive, rows.outputs[:, 0].astype(float)
    )
    points = {(point.x, point.y) for point in curve.points[:-1]}
    assert 200 < len(points) < 250 and points <= set(zip(recalls, precisions, strict=True))
    is_predicted, (ring,) = rows.outputs[:, 0] >= threshold, marker.points
    expected = (
        sk.recall_score(is_positive, is_predicted),
        sk.precision_score(is_positive, is_predicted),
    )
    assert ring.is_marked and (ring.x, ring.y) == expected and expected in points


def test_calibration_is_scikit_learns():
    binary, multiclass = (generate_classification_rows(list(x), 600) for x in ("ab", "abcd"))
    multilabel = generate_multilabel_rows(list("abc"), 600)
    is_correct = multiclass.outputs.argmax(axis=1) == multiclass.targets
    for rows, outcomes, probabilities in (
        (binary, binary.targets, binary.outputs[:, 1]),
        (multiclass, is_correct, multiclass.outputs.max(axis=1)),
        (multilabel, multilabel.targets.ravel(), multilabel.outputs.ravel()),
    ):
        observed, predicted = calibration_curve(
            outcomes, probabilities, n_bins=10, strategy="uniform"
        )
        series = build_calibration_section(build_report_data(rows)).blocks[0].series[1]
        np.testing.assert_allclose(get_coordinates(series).T, [predicted, observed])


def test_of_many_classes_the_matrix_shows_the_most_confused():
    rows = generate_classification_rows([*map(str, range(40))], 2000)
    predictions = rows.outputs.argmax(axis=1)
    rows.targets[predictions == 20] = 39
    matrix, pairs = build_confusion_section(build_report_data(rows)).blocks
    indices = [*map(int, matrix.row_names)]
    assert len(indices) == 16 and indices[:2] == [39, 20] and pairs.rows[0][:2] == ["39", "20"]
    expected = sk.confusion_matrix(rows.targets, predictions, labels=indices)
    np.testing.assert_array_equal(np.array(matrix.counts)[:, :-1], expected)
    np.testing.assert_array_equal(np.sum(matrix.counts, axis=1), np.bincount(rows.targets)[indices])


def test_a_multilabel_matrix_counts_missed_labels_by_the_spurious_ones():
    rows = generate_multilabel_rows(["a", "b"], 5)
    rows.targets[:] = [[1, 0], [1, 0], [1, 0], [1, 1], [0, 1]]
    rows.outputs[:] = [[0, 1], [0, 1], [0, 0], [0, 1], [1, 1]]
    data = build_report_data(rows)
    (matrix,) = build_confusion_section(data).blocks
    assert (matrix.counts, matrix.row_totals) == ([[0, 2, 4], [0, 2, 0]], [4, 2])
    outcome = dict(build_mistake_section(data).blocks[0].outcome)
    assert outcome == {"spurious": "b (100.0%)", "missed": "a (0.0%)"}


def test_regression_plots_show_the_predictions_residuals_and_coverage():
    rows = generate_regression_rows(1000)
    rows.targets[7] = 1e6
    data, (predictions, lower, upper) = (
        build_report_data(rows),
        rows.task.predict_intervals(rows.outputs),
    )
    scatter, histogram = build_residual_section(data).blocks
    points = {(point.x, point.y) for point in scatter.series[0].points}
    assert len(points) > 990 and points < set(zip(rows.targets, predictions, strict=True))
    assert scatter.x.ticks[-1] < 10 and f"{1000 - len(points)} off" in scatter.series[0].name
    outline = get_coordinates(histogram.series[0])
    expected_counts, _ = np.histogram(rows.targets - predictions, outline[::2, 0])
    np.testing.assert_array_equal(outline[1:-1:2, 1], expected_counts)
    is_covered = (lower <= rows.targets) & (rows.targets <= upper)
    coverages = get_coordinates(build_coverage_section(data).blocks[0].series[0])[:, 1]
    np.testing.assert_allclose(coverages, is_covered[predictions.argsort()].reshape(10, -1).mean(1))
    assert build_mistake_section(data).blocks[0].row_number == 8


def test_a_large_bad_slice_outranks_the_noise_of_tiny_ones():
    """Every other row is scored. By chance, some slices of 10 rows have a higher error rate."""
    rng, rows = np.random.default_rng(0), generate_classification_rows(["a", "b"], 4000)
    is_wrong = rng.random(4000) < np.repeat([0.3, 0.15], [1000, 3000])
    rows = replace(
        rows, row_indices=2 * rows.row_indices, targets=rows.outputs.argmax(1) ^ is_wrong
    )
    shops = ["Big ", "BIG"] * 500 + [f"tiny {index // 10}" for index in range(3000)]
    cells = {
        ("noise", "category"): rng.choice(["x", "y", ""], 8000).tolist(),
        ("shop", "category"): [cell for shop in shops for cell in (shop, "unscored")],
    }
    charts = build_slice_section(build_report_data(rows, cells)).blocks
    assert [chart.title for chart in charts] == ["shop", "noise"]
    first, second, *_ = charts[0].bars
    assert (first.name, first.row_count, first.value) == (
        "Big",
        1000,
        f"{is_wrong[:1000].mean():.1%}",
    )
    assert second.length > first.length
    assert [bar for chart in charts for bar in chart.bars if bar.is_highlighted] == [first]


def test_mistakes_are_ranked_by_confidence_and_show_their_own_rows_cells():
    rows = generate_classification_rows(list("abc"), 500)
    rows = replace(rows, row_indices=11 * rows.row_indices)  # They span two batches.
    row_count = rows.row_indices[-1] + 1
    exif = Image.Exif()
    exif[0x0112], exif[0x013B] = 6, "private"  # The orientation and the artist.
    photo = encode_image((900, 300), exif=exif, comment="private")
    cells = {
        ("note", "text"): [f"text {index + 1}" for index in range(row_count)],
        ("photo", "image"): [photo] * row_count,
        ("film", "video"): [encode_image((8, 8), "GIF")] * row_count,
        ("scan", "image"): [b"not an image"] * row_count,
    }
    cards = build_mistake_section(build_report_data(rows, cells)).blocks
    confidences = rows.outputs.max(axis=1) * (rows.outputs.argmax(axis=1) != rows.targets)
    assert [card.row_number for card in cards] == list(11 * np.argsort(-confidences)[:12] + 1)
    assert all(card.texts == [("note", f"text {card.row_number}")] for card in cards)
    files = [base64.b64decode(url.partition(",")[2]) for _, url in cards[0].thumbnails]
    assert [Image.open(io.BytesIO(file)).size for file in files] == [(75, 224), (8, 8)]
    assert b"private" not in files[0]


@pytest.mark.filterwarnings("error")
def test_degenerate_rows_give_a_page_with_finite_figures():
    binary = generate_classification_rows(["a", "b"], 20, metric="auroc")
    multiclass = generate_classification_rows(list("abc"), 20, metric="f1")
    multilabel, regression = generate_multilabel_rows(["a", "b"], 20), generate_regression_rows(20)
    for rows in (
        generate_classification_rows(["a", "b"], 1, metric="log_loss"),
        replace(binary, targets=np.zeros(20, int)),
        replace(binary, task=binary.task.override_threshold(1)),
        replace(multiclass, targets=np.full(20, 3)),  # A class that the model lacks.
        replace(multilabel, targets=np.zeros((20, 2), np.int8)),
        replace(multilabel, targets=np.ones((20, 3), np.int8)),
        generate_regression_rows(1, metric="rmse"),
        replace(regression, targets=np.zeros(20), outputs=np.zeros((20, 2), np.float32)),
        generate_regression_rows(20, transform=TargetTransform(center=1e12), metric="mae"),
        generate_regression_rows(20, transform=TargetTransform(width=1e-9, mean=9, std=4)),
    ):
        cells = {("shop", "category"): ["ab"[i % 2] for i in range(len(rows.targets))]}
        assert not re.search(r"\b(nan|inf|None)\b", render_html(build_report_data(rows, cells)))


def test_pages_in_a_browser_fit_and_show_users_text_as_text(tmp_path):
    names = [MARKUP, HEBREW, "W" * 5000, "\u202eabc"]
    photo_path = tmp_path / f"{MARKUP}.jpg"
    photo_path.write_bytes(encode_image((2000, 20)))
    cells = {
        (f"{MARKUP} 1", "text"): [f"{MARKUP}</p>{'W' * 5000}"] * 400,
        (f"{MARKUP} 2", "image"): [str(photo_path)] * 400,
        (f"{MARKUP} 3", "category"): names * 100,
        **{(f"number {index}", "number"): range(400) for index in range(30)},
    }
    with launch_browser() as page:
        for rows in (
            generate_classification_rows([*names, *map(str, range(996))], 400),
            generate_multilabel_rows(names, 400),
            generate_regression_rows(400),
            generate_classification_rows([HEBREW, MARKUP], 400),
        ):
            data = build_report_data(rows, cells, f"{MARKUP}\udcff")
            html = render_html(data)
            assert len(html) < 400_000 and str(tmp_path) not in html
            open_page(page, html, tmp_path / "page.html")
            assert page.title() == rf"Evaluation of {MARKUP}\udcff"
            assert page.inner_text(".score strong") == f"{data.metrics['score']:.4f}"
            assert page.inner_text("article .text p").startswith(f"{MARKUP}</p>WWW")
            assert f"{MARKUP} 2 {MARKUP}.jpg" in page.inner_text("article ul")
            assert page.evaluate("[...document.images].map(x => x.naturalWidth)") == [224] * 12
            assert page.evaluate("document.body.scrollHeight") < 12_000
            assert "\u202e" not in html and html.count(HEBREW) == html.count(
                f"\u2068{HEBREW}\u2069"
            )
        expected = sk.confusion_matrix(rows.targets, rows.outputs.argmax(axis=1))
        assert page.locator(".matrix td").all_inner_texts() == [*map(str, expected.ravel())]
        plot = page.locator("svg:has(.ring)")
        ring, metrics = plot.locator(".ring").bounding_box(), data.class_metrics[MARKUP]
        bottom, *_, top = (rule.bounding_box() for rule in plot.locator(".rule").all())
        center_y = ring["y"] + ring["height"] / 2
        precision = (bottom["y"] - center_y) / (bottom["y"] - top["y"])
        assert precision == pytest.approx(metrics["precision"], abs=0.01)
