"""What a checkpoint and its bundle have in common: columns, task, embeddings and the plan."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from mmedge.runtime.bundle.record import Record
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.preprocessing.audio import AudioRecipe
from mmedge.runtime.preprocessing.image import ImageRecipe
from mmedge.runtime.preprocessing.signal import SignalRecipe
from mmedge.runtime.preprocessing.tabular import TabularRecipe
from mmedge.runtime.preprocessing.text import TextRecipe
from mmedge.runtime.preprocessing.tfidf import TermsRecipe
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.value_parsing import normalize_column_name
from mmedge.runtime.tasks.classification import ClassificationTask
from mmedge.runtime.tasks.multilabel import MultilabelTask
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.runtime.tasks.regression import RegressionTask

Recipe = Annotated[
    TextRecipe | ImageRecipe | AudioRecipe | SignalRecipe | TabularRecipe | TermsRecipe,
    Field(discriminator="kind"),
]
AnyTask = ClassificationTask | RegressionTask | MultilabelTask

TEMPERATURE = 0.07  # Logits in a shared space are cosine similarities divided by this.


class Branch(Record):
    """A recipe, and the sequence of stages that maps its arrays to one `vector` per cell."""

    name: str  # Generated, never a column name, because tensor and file names are derived from it.
    modality: str  # The display name in reports.
    recipe: Recipe
    stages: list[str]
    width: int = 256  # The length of a vector.
    is_view: bool = False  # Whether a vector holds the task's outputs, and so is a prediction.

    @property
    def has_encoder(self) -> bool:
        """Whether the first stage is a large encoder, which then dominates the branch's cost."""
        recipe = self.recipe
        return (
            recipe.pretrained
            if recipe.kind == "audio"
            else recipe.kind in ("text", "image", "video")
        )


class Pass(Record):
    """Branches and a head. A row whose confidence is below `threshold` continues to the next pass.

    The head takes `<branch>_vectors` and `<branch>_index`, and returns the task's outputs.
    """

    branches: list[str]
    head: str
    threshold: float = 0.0


class Embedding(Record):
    """The `embedding` output of a stage with a head's inputs; with no stage, a branch's vectors."""

    name: str
    branches: list[str]
    stage: str | None = None
    width: int
    needs_all: bool = True  # Whether a row needs an input for all of the branches, or for any one.


class ModelSpec(Record):
    method: str
    columns: list[ColumnSpec]
    label: AnyTask | None
    branches: list[Branch]
    passes: list[Pass]  # Empty without a label.
    embeddings: list[Embedding] = []  # noqa: RUF012 (pydantic copies it)
    shared_space: bool = False  # Whether all the embeddings can be compared with each other.
    identity: str = ""  # A hash of the checkpoint's weights, which its bundles inherit.

    @property
    def shared_embeddings(self) -> list[Embedding]:
        """The embeddings that share a space, and so support retrieval and zero-shot classes."""
        return self.embeddings if self.shared_space else []

    @property
    def has_optional_columns(self) -> bool:
        """Whether a table may omit input columns. Either all of them are optional, or none."""
        return any(column.optional for column in self.columns)

    @property
    def language_column(self) -> str | None:
        """The name of the column that holds each row's language."""
        return next((column.name for column in self.columns if column.kind == "language"), None)

    def require_label(self) -> PredictionTask:
        if self.label is None:
            raise MmedgeError(
                "This model was trained without --label, so it has no classes. "
                "Use embed or search, or describe classes with --classes."
            )
        return self.label

    def list_stage_names(self) -> list[str]:
        return [
            *(name for branch in self.branches for name in branch.stages),
            *(step.head for step in self.passes),
            *(embedding.stage for embedding in self.embeddings if embedding.stage),
        ]

    def list_encoder_stages(self) -> list[str]:
        return [branch.stages[0] for branch in self.branches if branch.has_encoder]

    def get_embeddings(self, names: Sequence[str]) -> list[Embedding]:
        """Return all embeddings if `names` is empty. "a+b" and "b+a" name the same pair."""
        if not self.embeddings:
            raise MmedgeError(
                "This bundle's plan was optimized for prediction, and has no embeddings. "
                "Export without --max-drop."
            )

        def normalize_name(name: str) -> tuple[str, ...]:
            return tuple(sorted(map(normalize_column_name, name.split("+"))))

        by_name = {embedding.name: embedding for embedding in self.embeddings}
        by_key = {normalize_name(embedding.name): embedding for embedding in self.embeddings}
        for name in names:
            if normalize_name(name) not in by_key:
                available = ", ".join(map(repr, by_name))
                raise MmedgeError(f"The model has no embedding {name!r}. It has {available}.")
        matches = [by_name.get(name) or by_key[normalize_name(name)] for name in names]
        return matches or self.embeddings

    def get_input_columns(self, embeddings: Sequence[Embedding]) -> list[ColumnSpec]:
        branch_names = {name for embedding in embeddings for name in embedding.branches}
        branches = (branch for branch in self.branches if branch.name in branch_names)
        column_names = {name for branch in branches for name in branch.recipe.input_columns}
        return [column for column in self.columns if column.name in column_names]

    def get_input_recipe(self, stage_name: str) -> Recipe | None:
        """Return the recipe that builds a stage's inputs, if it is the first stage of a branch."""
        recipes = (branch.recipe for branch in self.branches if branch.stages[0] == stage_name)
        return next(recipes, None)
