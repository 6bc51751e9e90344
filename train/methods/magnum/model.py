"""MAGNUM's stages, assembled for a table's branches."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mmedge.runtime.bundle.spec import Branch, Embedding, Recipe
from mmedge.runtime.preprocessing.buckets import PreparedBranch
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.train.encoders.factory import EncoderSources, build_encoder, get_input_axes
from mmedge.train.methods.magnum.compressor import Compressor
from mmedge.train.methods.magnum.fusion import FusedEmbedding, FusionHead
from mmedge.train.methods.magnum.nodes import NodeStage
from mmedge.train.methods.magnum.settings import MagnumSettings
from mmedge.train.stage import HEAD, Network, Stage, compute_head_input, create_branch_embeddings
from mmedge.train.tasks import create_task_loss

_WIDTH = 256


def create_branch(name: str, modality: str, recipe: Recipe) -> Branch:
    stages = [f"{name}_encoder", f"{name}_compressor"]
    return Branch(name=name, modality=modality, recipe=recipe, stages=stages, width=_WIDTH)


class Magnum(Network):
    head: FusionHead

    def __init__(
        self,
        branches: Sequence[Branch],
        task: PredictionTask,
        settings: MagnumSettings,
        sources: EncoderSources,
    ) -> None:
        stages: dict[str, Stage] = {}
        for branch in branches:
            encoder = build_encoder(
                branch, sources, settings.prompts, settings.rank, settings.max_column_nodes
            )
            node_stage = stages[branch.stages[0]] = NodeStage(
                encoder, get_input_axes(branch.recipe), _WIDTH
            )
            node_stage.supports_fp16 = branch.has_encoder
            if branch.recipe.kind == "tabular" and task.name in settings.interaction_tasks:
                node_stage.add_interactions(branch.recipe)
            stages[branch.stages[1]] = Compressor(_WIDTH, settings.k)
        branch_names = [branch.name for branch in branches]
        fused = Embedding(
            name="fused", branches=branch_names, stage="fused", width=_WIDTH, needs_all=False
        )
        head = FusionHead(branch_names, _WIDTH, create_task_loss(task))
        super().__init__(
            branches, stages | {HEAD: head}, [*create_branch_embeddings(branches), fused]
        )
        # Not a submodule: it shares the head's weights.
        self.stages["fused"] = FusedEmbedding(head)

    def forward(self, batch: Mapping[str, PreparedBranch]) -> Tensor:
        """Return the uncalibrated logits, with gradients."""
        device = self.head.shift.device
        inputs: list[Tensor] = []
        for branch in self.branches:
            stages = [self.stages[name] for name in branch.stages]
            inputs += compute_head_input(stages, batch[branch.name], _WIDTH, device)
        with torch.autocast(device.type, enabled=False):
            return self.head.compute_logits(*inputs)
