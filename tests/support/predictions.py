import numpy as np


def get_probabilities(table):
    names = [name for name in table.column_names if name.startswith("p_")]
    return np.column_stack([table[name].to_numpy() for name in names])


def get_outputs(table):
    """The probabilities, or the logs of a positive prediction and of its interval."""
    if "prediction_lower" not in table.column_names:
        return get_probabilities(table)
    names = "prediction", "prediction_lower", "prediction_upper"
    return np.log1p(np.column_stack([table[name].to_numpy() for name in names]))


def compute_match_rate(actual, expected, tolerance=1e-3):
    """The fraction of rows whose outputs all agree within `tolerance`."""
    return (np.abs(get_outputs(actual) - get_outputs(expected)).max(axis=1) <= tolerance).mean()


def get_embeddings(table):
    """[rows, embeddings, width], with NaN where a row lacks an embedding."""
    names = [name for name in table.column_names if name.startswith("embedding_")]
    columns = [table[name].to_pylist() for name in names]
    width = max(len(cell) for column in columns for cell in column if cell)
    embeddings = np.array([[cell or [np.nan] * width for cell in column] for column in columns])
    return embeddings.swapaxes(0, 1)


def have_same_directions(actual, expected):
    """Whether the same embeddings are missing, and the rest have a cosine of at least 0.9999."""
    a, b = get_embeddings(actual), get_embeddings(expected)
    cosines = (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
    return np.array_equal(np.isnan(a), np.isnan(b)) and np.nanmin(cosines) >= 0.9999
