import numpy as np
import pytest

from mmedge.export.budget.cascade.class_recalls import create_class_veto
from mmedge.export.budget.cascade.plans import select_cascade
from mmedge.export.budget.drop_estimation import DropEstimate, DropEstimator
from mmedge.export.budget.plan_selection import Candidate, select_plan
from mmedge.runtime.tasks.classification_metrics import compute_macro_weights
from tests.support.simulated_models import build_pass, create_classifier

ROW_INDICES = np.arange(2000)
LABELS = ROW_INDICES % 2
TASK, CORRECT_OUTPUTS = create_classifier(2), np.eye(2)[LABELS]


def flip_outputs(row_mask):
    return np.where(row_mask[:, None], 1 - CORRECT_OUTPUTS, CORRECT_OUTPUTS)


def create_pass(costs, outputs=CORRECT_OUTPUTS, confidences=None):
    return build_pass(TASK, costs, outputs, CORRECT_OUTPUTS, confidences)


def search_passes(passes, row_weights=(None,), is_vetoed=lambda _: False):
    estimators = [
        DropEstimator(TASK, CORRECT_OUTPUTS, LABELS, ROW_INDICES, weights)
        for weights in row_weights
    ]
    return select_cascade(passes, estimators, is_vetoed, max_drop=1, max_cost=10)


def test_cascade_defers_uncertain_rows_and_counts_a_shared_branch_once():
    text_pass = create_pass({"text": 1.0}, flip_outputs(ROW_INDICES < 200), ROW_INDICES / 2000)
    full_pass = create_pass({"text": 1.0, "image": 10.0})
    best, estimates = search_passes([text_pass, full_pass])
    assert best.passes == (text_pass, full_pass) and best.row_fractions == (1, 0.1)
    assert best.cost == pytest.approx(1 + 0.1 * 10) and next(iter(estimates)) is best
    np.testing.assert_array_equal(best.compute_outputs(), CORRECT_OUTPUTS)
    assert [round(estimate.drop) for estimate in estimates.values()] == [0, 2, 4]


def test_a_third_pass_is_added_where_it_lowers_the_cost():
    passes = [
        create_pass({str(cost): cost}, flip_outputs(error_count > ROW_INDICES), ROW_INDICES / 2000)
        for cost, error_count in ((0.1, 1000), (1, 200), (10, 0))
    ]
    best = search_passes(passes).best
    assert best.passes == tuple(passes) and best.row_fractions == (1, 0.5, 0.1)


@pytest.mark.parametrize(
    ("drop", "standard_error", "is_selected"),
    [(0.3, 0.4, True), (0.4, 0.4, False), (-1, 1.1, True), (np.nan, np.nan, False)],
)
def test_the_one_sided_95_percent_bound_must_fit(drop, standard_error, is_selected):
    plan, estimate = Candidate(cost=1, regret=0), DropEstimate(drop, standard_error)
    assert (select_plan([plan], lambda _: estimate, lambda _: False, 1).best is plan) == is_selected


def test_lucky_labels_cannot_select_a_plan_that_is_off_the_label_free_front():
    cheapest, lucky, closest = Candidate(1, regret=5), Candidate(2, 6), Candidate(3, 1)
    drops = {cheapest: 3, lucky: -1, closest: 0.5}
    selection = select_plan(drops, lambda plan: DropEstimate(drops[plan], 0.1), lambda _: False, 1)
    assert selection.best is closest and [*selection.estimates] == [closest, cheapest]


def test_plan_that_moves_errors_to_another_class_is_rejected():
    baseline, outputs = (flip_outputs((i == LABELS) & (ROW_INDICES < 200)) for i in (0, 1))
    veto = create_class_veto(TASK, baseline, LABELS, ROW_INDICES, max_drop=1)
    assert veto(outputs) and not veto(baseline)
    assert search_passes([create_pass({"text": 1.0})], is_vetoed=lambda _: True) == (None, {})


def test_thresholds_do_not_split_tied_confidences():
    confidences = np.repeat([-1, 0.2, 0.20001, 0.6], 500)
    assert create_pass({}, confidences=confidences).thresholds == pytest.approx([1e-6, 0.400005])
    assert create_pass({}).thresholds == []


def test_errors_in_a_rare_language_exceed_only_the_macro_budget():
    macro_weights = compute_macro_weights(np.where(ROW_INDICES < 200, "et", "cs").tolist())
    text_pass = create_pass({"text": 1.0}, flip_outputs(ROW_INDICES < 10))
    for row_weights, expected_drop in (([None], 0.5), ([None, macro_weights], 2.5)):
        best, estimates = search_passes([text_pass], row_weights)
        (estimate,) = estimates.values()
        assert estimate.drop == pytest.approx(expected_drop, rel=0.05)
        assert (best is not None) == (expected_drop < 1)
