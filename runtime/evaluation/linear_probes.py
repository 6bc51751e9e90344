"""Linear and few-shot probes: the accuracy of a logistic regression on an embedding."""

from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array

SHOT_COUNTS = (1, 2, 5, 10, 20)
SEED_COUNT = 5
_STEP_COUNT = 200
_L2_PENALTY = 0.01  # On the summed loss. Embeddings have unit norm.


def fit_logistic_regression(features: Array, labels: Array, class_count: int) -> Array:
    """Return [width + 1, class_count]: the weights, then the bias.

    Uses Nesterov's method, preconditioned with Böhning's bound on the Hessian.
    """
    x = np.c_[features, np.ones(len(features), features.dtype)]
    targets = np.eye(class_count, dtype=features.dtype)[labels]
    hessian_bound = x.T @ x / 2 + _L2_PENALTY * np.eye(x.shape[1])
    preconditioner = np.linalg.inv(hessian_bound).astype(features.dtype)
    weights = lookahead = np.zeros((x.shape[1], class_count), features.dtype)
    for step in range(_STEP_COUNT):
        logits = x @ lookahead
        exp_logits = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities = exp_logits / exp_logits.sum(axis=1, keepdims=True)
        gradient = x.T @ (probabilities - targets) + _L2_PENALTY * lookahead
        previous_weights, weights = weights, lookahead - preconditioner @ gradient
        lookahead = weights + step / (step + 3) * (weights - previous_weights)
    return weights


def compute_probe_metrics(
    vectors: Array, labels: Array, train_mask: Array | None, input_keys: Array
) -> dict[str, Any] | None:
    """Return the accuracy over seeds, training on rows in `train_mask` and testing on the others.

    With no `train_mask`, each seed trains on half of every class, and rows with equal `input_keys`
    stay in the same half.
    """
    is_usable = ~np.isnan(vectors[:, 0]) & (labels >= 0)
    vectors, labels = vectors[is_usable], labels[is_usable]
    accuracies: dict[int, list[float]] = {}  # By shot count; 0 is the linear probe.
    for seed in range(SEED_COUNT):
        order = np.random.default_rng(seed).permutation(len(labels))
        if train_mask is None:
            train_rows, test_rows = _split_classes_in_half(order, labels, input_keys[is_usable])
        else:
            is_train = train_mask[is_usable]
            train_rows, test_rows = order[is_train[order]], np.flatnonzero(~is_train)
        if not len(train_rows) or not len(test_rows):
            return None
        train_labels = labels[train_rows]
        index_in_class = compute_index_in_class(train_labels)
        class_sizes = np.bincount(train_labels)[train_labels]
        # The fit is deterministic, so each seed omits 10% of the linear probe's rows.
        subsets = {0: index_in_class < 0.9 * class_sizes}
        subsets |= {shot_count: index_in_class < shot_count for shot_count in SHOT_COUNTS}
        for shot_count, subset in subsets.items():
            weights = fit_logistic_regression(
                vectors[train_rows[subset]], train_labels[subset], labels.max() + 1
            )
            predictions = (vectors[test_rows] @ weights[:-1] + weights[-1]).argmax(axis=1)
            accuracy = float((predictions == labels[test_rows]).mean())
            accuracies.setdefault(shot_count, []).append(accuracy)
    summaries = {
        str(shot_count): {"mean": float(np.mean(values)), "std": float(np.std(values))}
        for shot_count, values in accuracies.items()
    }
    return {"linear": summaries.pop("0"), "few_shot": summaries}


def _split_classes_in_half(order: Array, labels: Array, input_keys: Array) -> tuple[Array, Array]:
    """Return the training rows in the given `order`, and the test rows."""
    keys = input_keys[order]
    first_indices = np.sort(np.unique(keys, return_index=True)[1])
    is_even = compute_index_in_class(labels[order[first_indices]]) % 2 == 0
    train_rows = order[np.isin(keys, keys[first_indices[is_even]])]
    return train_rows, np.setdiff1d(order, train_rows)


def compute_index_in_class(labels: Array) -> Array:
    """Return, for each row, the number of earlier rows with the same label."""
    order = np.argsort(labels, kind="stable")
    indices = np.empty(len(labels), np.intp)
    indices[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return indices
