"""What the views over TF-IDF weights share: their stage, term matrices and per-language models."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.preprocessing.tfidf import TermsRecipe
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.train.data.batches import get_input_mask
from mmedge.train.data.dataset import Dataset
from mmedge.train.encoders.factory import EncoderSources
from mmedge.train.methods.branches import BranchLayout
from mmedge.train.methods.gfun.context import StackingContext
from mmedge.train.methods.gfun.folds import FINAL_FOLD, NO_FOLD
from mmedge.train.methods.gfun.settings import GFunSettings
from mmedge.train.methods.gfun.views.protocol import build_view_branch
from mmedge.train.stage import Stage
from mmedge.train.tasks import TaskLoss
from mmedge.train.trainer.progress import track_progress

SECONDS_PER_CHARACTER = 2e-7  # To tokenize a text and look up its words, on one CPU core.
_CHUNK_SIZE = 4096

type TermMatrix = Any  # A SciPy sparse array of shape [rows, terms].
# From a term matrix, its targets and their task to a weight and a bias.
type LinearFitter = Callable[[TermMatrix, Array, PredictionTask], tuple[Array, Array]]


def build_term_branches(
    dataset: Dataset, view_name: str, recipe: TermsRecipe | None
) -> BranchLayout:
    branch_name = view_name.replace("-", "_")
    return [build_view_branch(dataset, branch_name, view_name, recipe)] if recipe else [], {}


class TermClassifier(Stage):
    """Every step after TF-IDF is linear, so all are folded into one row of logits per id."""

    outputs = ("vector",)

    def __init__(self, id_count: int, loss: TaskLoss) -> None:
        super().__init__()
        self.loss = loss
        self.inputs = dict.fromkeys(("ids", "weights"), ("batch", "terms"))
        self.table = nn.Buffer(torch.zeros(id_count, loss.task.output_width))

    def forward(self, ids: Tensor, weights: Tensor) -> tuple[Tensor]:
        return (self.loss.to_outputs((weights[:, None] @ F.embedding(ids, self.table))[:, 0]),)


class TermView:
    """A subclass adds `estimate_cost`, and a `fit` that fills `table` and sets `posteriors`."""

    is_cross_validated = True
    posteriors: Array

    @staticmethod
    def build_stages(
        branch: Branch, loss: TaskLoss, settings: GFunSettings, sources: EncoderSources
    ) -> Sequence[Stage]:
        assert isinstance(branch.recipe, TermsRecipe)
        return [TermClassifier(branch.recipe.size, loss)]

    def __init__(self, branch: Branch, stages: Sequence[Stage], context: StackingContext) -> None:
        (classifier,) = stages
        assert isinstance(branch.recipe, TermsRecipe) and isinstance(classifier, TermClassifier)
        self.name, self.recipe, self.width = branch.name, branch.recipe, branch.width
        self.context, self.folds, self.row_batch = context, context.folds, context.run.dataset.rows
        self.preprocessor = self.recipe.load_preprocessor(context.run.checkpoint_directory)
        # Shares the stage's memory. Its first rows are the biases of the languages.
        self.table: Array = classifier.table.numpy()

    def predict_out_of_fold(self) -> Array:
        return self.posteriors

    def count_characters(self) -> int:
        rows = self.folds.get_used_rows().tolist()
        columns = [self.row_batch.columns[name] for name in self.recipe.columns]
        return sum(len(cells[row]) for cells in columns for row in rows)

    def fit_per_language(self, fit_linear: LinearFitter) -> tuple[Array, dict[int, Array]]:
        """Cross-validate one model per language, and write the final models into `table`.

        Returns the out-of-fold outputs, which are NaN for a row with no text in a known language,
        and by language id the term ids that its model uses.
        """
        folds, held_out_index = self.folds, self.folds.get_held_out_index()
        outputs = np.full((len(folds.held_out_rows), self.width), np.nan, np.float32)
        term_ids = {}
        language_groups = self.group_by_language(folds.get_used_rows())
        for language_id, rows in track_progress(
            language_groups, len(self.recipe.languages), "languages"
        ):
            terms, fold_ids = self.build_term_matrix(rows, language_id), folds.fold_ids[rows]
            used_ids = np.unique(terms.indices)
            terms, is_training = terms[:, used_ids], fold_ids != FINAL_FOLD
            # A large table holds out so few rows that one model can exclude all folds at once.
            if (fold_ids[is_training] == NO_FOLD).mean() >= 0.8:
                fold_ids = np.where(is_training, np.minimum(fold_ids, 0), FINAL_FOLD)
            for fold_id in sorted({*fold_ids.tolist(), FINAL_FOLD} - {NO_FOLD}):
                is_held_out = fold_ids == fold_id
                fit_mask = is_training & ~is_held_out
                targets = folds.targets[rows[fit_mask]]
                weight, bias = fit_linear(terms[fit_mask], targets, folds.loss.task)
                outputs[held_out_index[rows[is_held_out]]] = terms[is_held_out] @ weight + bias
            self.table[used_ids], self.table[language_id] = weight, bias
            term_ids[language_id] = used_ids
        return outputs, term_ids

    def calibrate_per_language(self, logits: Array, term_ids: dict[int, Array]) -> Array:
        """Calibrate `table` and the out-of-fold `logits` in place, and return their posteriors.

        A language with few training rows gets outputs close to the prior.
        """
        held_out_rows = self.folds.held_out_rows
        for language_id, rows in self.group_by_language(held_out_rows):
            mask = np.isin(held_out_rows, rows)
            scale, shift = self.folds.fit_calibration(logits[mask], held_out_rows[mask])
            self.table[term_ids[language_id]] *= scale
            self.table[language_id] = self.table[language_id] * scale + shift
            logits[mask] = logits[mask] * scale + shift
        return self.folds.to_outputs(logits)

    def group_by_language(self, rows: Array) -> Iterator[tuple[int, Array]]:
        """Each language's id, and those of `rows` that have text in that language."""
        rows = rows[get_input_mask(self.row_batch, self.recipe.columns)[rows]]
        row_languages = np.array(self.row_batch.columns[self.recipe.language], np.object_)[rows]
        for language_id, language in enumerate(self.recipe.languages):
            yield language_id, rows[row_languages == language]

    def build_term_matrix(self, rows: Array, language_id: int) -> TermMatrix:
        """The TF-IDF weights of `rows`, computed by the runtime's preprocessor."""
        columns = [self.row_batch.columns[name] for name in self.recipe.columns]
        blocks = [sparse.csr_array((0, self.recipe.size), dtype=np.float32)]
        for start in range(0, len(rows), _CHUNK_SIZE):
            texts = [[cells[row] for cells in columns] for row in rows[start : start + _CHUNK_SIZE]]
            language_ids = np.full(len(texts), language_id)
            text_indices, ids, weights = self.preprocessor.compute_weights(texts, language_ids)
            coordinates = text_indices.astype(np.int32), ids.astype(np.int32)  # For liblinear.
            blocks.append(sparse.csr_array((weights, coordinates), (len(texts), self.recipe.size)))
        return sparse.vstack(blocks, "csr")
