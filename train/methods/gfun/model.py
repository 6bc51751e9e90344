"""MM-gFun's network: the stages of each view, and the meta-classifier."""

from collections.abc import Sequence

from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.train.encoders.factory import EncoderSources
from mmedge.train.methods.gfun.meta_classifier import MetaClassifier
from mmedge.train.methods.gfun.settings import GFunSettings
from mmedge.train.methods.gfun.views.registry import get_view_class
from mmedge.train.stage import HEAD, Network, Stage, create_branch_embeddings
from mmedge.train.tasks import create_task_loss


class GFun(Network):
    def __init__(
        self,
        branches: Sequence[Branch],
        task: PredictionTask,
        settings: GFunSettings,
        sources: EncoderSources,
    ) -> None:
        stages: dict[str, Stage] = {}
        loss = create_task_loss(task)
        for branch in branches:
            view_stages = get_view_class(branch).build_stages(branch, loss, settings, sources)
            stages.update(zip(branch.stages, view_stages, strict=True))
        view_names = [branch.name for branch in branches]
        stages[HEAD] = MetaClassifier(view_names, loss, settings.policy, settings.weighs_views)
        super().__init__(branches, stages, create_branch_embeddings(branches))
