import numpy as np

from mmedge.runtime.preprocessing.buckets import BucketLimit
from mmedge.runtime.preprocessing.categories import CategoryVocabulary
from mmedge.runtime.preprocessing.tabular import QuantileScale, TabularRecipe
from mmedge.runtime.tables.row_batch import RowBatch

LIMIT = BucketLimit(max_rows=8, max_tokens=1000)


def test_a_missing_number_is_masked_and_an_unseen_category_is_counted(tmp_path):
    recipe = TabularRecipe(
        scales=[QuantileScale(column="n", is_date=False, values=[0, 10], ranks=[0, 1])],
        vocabularies=[CategoryVocabulary(column="c", values=["a"])],
    )
    columns = {"n": [0, np.nan, np.inf, np.nan], "c": ["a", "new", "n/a", ""]}
    prepared = recipe.load_preprocessor(tmp_path).prepare_inputs(RowBatch(4, columns), LIMIT)
    assert prepared.index.tolist() == [1, 2, 3, 0]
    assert [len(rows) for rows in prepared.warnings.values()] == [1, 1]  # inf, and "new".
    assert prepared.buckets[0]["numbers"][:, 0, :2].tolist() == [[0, 1], [0, 0], [1, 1]]
    assert prepared.buckets[0]["categories"].tolist() == [[2], [1], [0]]
