"""What MM-gFun's training loop and network require of a view."""

from collections.abc import Sequence
from typing import Protocol

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.spec import Branch, Recipe
from mmedge.train.data.dataset import Dataset
from mmedge.train.encoders.factory import EncoderSources
from mmedge.train.methods.gfun.context import StackingContext
from mmedge.train.methods.gfun.settings import GFunSettings
from mmedge.train.stage import Stage
from mmedge.train.tasks import TaskLoss


class View(Protocol):
    """A base model, whose stages map one branch's inputs to the task's calibrated outputs.

    An instance exists only during training. Loading a checkpoint calls only `build_stages`.
    """

    # If False, only the validation rows get predictions, and the meta-classifier is fitted on them.
    is_cross_validated: bool

    @staticmethod
    def build_stages(
        branch: Branch, loss: TaskLoss, settings: GFunSettings, sources: EncoderSources
    ) -> Sequence[Stage]:
        """Untrained stages, one for each name in `branch.stages`."""

    def __init__(self, branch: Branch, stages: Sequence[Stage], context: StackingContext) -> None:
        """`stages` are those from `build_stages`."""

    def estimate_cost(self) -> float:
        """The time that `fit` takes on one CPU core, in seconds, to an order of magnitude."""

    def fit(self) -> None:
        """Train and calibrate the stages in place, resuming from any state that the run saved."""

    def predict_out_of_fold(self) -> Array:
        """After `fit`, outputs of shape [held-out rows, width].

        Each row comes from a model that was not fitted on it, and is NaN if there is no prediction.
        """


def build_view_branch(
    dataset: Dataset, name: str, modality: str, recipe: Recipe, feature_stages: Sequence[str] = ()
) -> Branch:
    """A branch whose last stage, after any `feature_stages`, gives the task's outputs."""
    return Branch(
        name=name,
        modality=modality,
        recipe=recipe,
        stages=[*feature_stages, f"{name}_view"],
        width=dataset.require_label().output_width,
        is_view=True,
    )
