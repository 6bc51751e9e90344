"""ConFu's stages: an encoder and a projection per modality, and a fusion per pair."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.runtime.bundle.spec import Branch, Embedding
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.train.encoders.factory import EncoderSources, FeatureExtractor
from mmedge.train.encoders.loading import PinnedModel
from mmedge.train.methods.confu.settings import ConFuSettings
from mmedge.train.stage import HEAD, Network, Stage, get_head_input_axes

EMBEDDING_DIM, NECK_DIM = 128, 256
PATTERN_COUNT = 8  # A pattern is a bit mask of a row's modalities, with bit i for the i-th.
_HIDDEN_DIM, _FUSION_DROPOUT = 512, 0.1


def _build_mlp(input_dim: int, output_dim: int, dropout: float) -> nn.Module:
    return nn.Sequential(
        nn.Linear(input_dim, _HIDDEN_DIM),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(_HIDDEN_DIM, output_dim),
    )


class Neck(Stage):
    """The MLP after a built-in encoder. It is trained even if the encoder is frozen."""

    outputs = ("vector",)

    def __init__(self, width: int) -> None:
        super().__init__()
        self.inputs = {"features": ("batch",)}
        self.centre, self.gain = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))
        self.layers = nn.Sequential(
            nn.Dropout(0.0), _build_mlp(width, NECK_DIM, 0.0), nn.LayerNorm(NECK_DIM)
        )

    def set_dropout(self, probability: float) -> None:
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = probability

    def forward(self, features: Tensor) -> tuple[Tensor]:
        return (self.layers((features - self.centre) * self.gain),)


class EmbeddingStage(Stage):
    """Applies `module` to the concatenated vectors of one or two branches, and L2-normalizes."""

    outputs = ("embedding",)

    def __init__(self, branch_names: Sequence[str], module: nn.Module) -> None:
        super().__init__()
        self.inputs, self.module = get_head_input_axes(branch_names), module

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        row_vectors = [
            F.embedding(index, F.pad(vectors, (0, 0, 1, 0)))
            for vectors, index in zip(inputs[::2], inputs[1::2], strict=True)
        ]
        return (F.normalize(self.module(torch.cat(row_vectors, 1)).float(), dim=1),)


class _BilinearTerm(nn.Module):
    """Low-rank products of two vectors' features."""

    def __init__(self, first_width: int, second_width: int, rank: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(first_width, rank), nn.Linear(second_width, rank)
        self.output = nn.Linear(rank, EMBEDDING_DIM, bias=False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        products: Tensor = self.output(self.first(first) * self.second(second))
        return products


class _MLPFusion(nn.Module):
    """An MLP over a pair of modalities, plus a bilinear term unless `bilinear_rank` is 0.

    An MLP must first learn to multiply its inputs, and stalls where neither is informative alone.
    """

    def __init__(self, first_width: int, second_width: int, bilinear_rank: int) -> None:
        super().__init__()
        self.first_width, self.modality_dropout = first_width, 0.0
        self.layers = _build_mlp(first_width + second_width, EMBEDDING_DIM, _FUSION_DROPOUT)
        self.bilinear = (
            _BilinearTerm(first_width, second_width, bilinear_rank) if bilinear_rank else None
        )

    def forward(self, x: Tensor) -> Tensor:
        first, second = x[:, : self.first_width], x[:, self.first_width :]
        if self.training and self.modality_dropout:
            uniform = torch.rand(len(x), 1, device=x.device)
            first = first * (uniform > self.modality_dropout)
            second = second * (uniform < 1 - self.modality_dropout)
            x = torch.cat((first, second), 1)
        fused: Tensor = self.layers(x)
        return fused + self.bilinear(first, second) if self.bilinear else fused


class _SumFusion(nn.Module):
    """The pairwise baseline learns no fusion: a pair's embedding is the sum of its two."""

    def __init__(self, first: nn.Linear, second: nn.Linear) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x: Tensor) -> Tensor:
        width = self.first.in_features
        return F.normalize(self.first(x[:, :width])) + F.normalize(self.second(x[:, width:]))


class _CustomFusion(nn.Module):
    is_opaque = True

    def __init__(self, module: nn.Module, width: int, rotation: int) -> None:
        """The input is rotated left by `rotation` features if `module` takes the pair reversed."""
        super().__init__()
        self.own, self.rotation = module, rotation  # "own" is part of the stored weight names.
        module_name = type(module).__name__
        try:
            shape = list(module.eval()(torch.zeros(2, width)).shape)
        except RuntimeError as error:
            raise MmedgeError(f"{module_name} cannot take [rows, {width}]: {error}") from error
        if shape != [2, EMBEDDING_DIM]:
            raise MmedgeError(f"{module_name} gives {shape[1:]} per row. Expected {EMBEDDING_DIM}.")

    def forward(self, x: Tensor) -> Tensor:
        x = torch.cat([x[:, self.rotation :], x[:, : self.rotation]], 1) if self.rotation else x
        with torch.autocast(x.device.type, enabled=False):
            fused: Tensor = self.own(x.float())
        return fused


class LinearProbeHead(Stage):
    """One linear classifier on the embeddings for each pattern of present modalities."""

    outputs = ("probabilities",)

    def __init__(
        self, branch_names: Sequence[str], embedding_stages: Sequence[Stage], class_count: int
    ) -> None:
        super().__init__()
        self.inputs = get_head_input_axes(branch_names)
        self.embeds = nn.ModuleList(embedding_stages)
        self.stage_input_names = [list(stage.inputs) for stage in embedding_stages]
        self.weight = nn.Buffer(
            torch.zeros(len(embedding_stages) * EMBEDDING_DIM, PATTERN_COUNT * class_count)
        )
        self.bias = nn.Buffer(torch.zeros(PATTERN_COUNT * class_count))

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        inputs_by_name = dict(zip(self.inputs, inputs, strict=True))
        embeddings = [
            stage(*(inputs_by_name[name] for name in input_names))[0]
            for stage, input_names in zip(self.embeds, self.stage_input_names, strict=True)
        ]
        # A pattern's weights are zero for the embeddings of its missing modalities.
        logits = (torch.cat(embeddings, 1) @ self.weight + self.bias).unflatten(
            1, (PATTERN_COUNT, -1)
        )
        bits = [index.float().clamp_max(1.0) * 2**i for i, index in enumerate(inputs[1::2])]
        patterns = torch.arange(PATTERN_COUNT, dtype=logits.dtype, device=logits.device)
        pattern_mask = (bits[0] + bits[1] + bits[2])[:, None] == patterns
        return (torch.where(pattern_mask[..., None], logits, 0.0).sum(1).softmax(-1),)


class ConFu(Network):
    shared_space = True

    def __init__(
        self,
        branches: Sequence[Branch],
        task: PredictionTask | None,
        settings: ConFuSettings,
        sources: EncoderSources,
    ) -> None:
        stages: dict[str, Stage] = {}
        for branch in branches:
            encoder = stages[branch.stages[0]] = FeatureExtractor(branch, sources)
            if isinstance(sources.get(branch.name), PinnedModel):
                encoder.requires_grad_(settings.fine_tune)
            if branch.stages[1:]:
                stages[branch.stages[1]] = Neck(encoder.width)
            else:
                encoder.outputs = ("vector",)
        projections = {branch.name: nn.Linear(branch.width, EMBEDDING_DIM) for branch in branches}
        embeddings = []
        for group in (*combinations(branches, 1), *combinations(branches, 2)):
            branch_names = [branch.name for branch in group]
            name = "+".join(branch.modality for branch in group)
            stage_name = "_".join([*branch_names, "embedding"])
            module = (
                _build_fusion(group, projections, settings, sources)
                if len(group) == 2
                else projections[branch_names[0]]
            )
            stages[stage_name] = EmbeddingStage(branch_names, module)
            embeddings.append(
                Embedding(name=name, branches=branch_names, stage=stage_name, width=EMBEDDING_DIM)
            )
        if task:
            embedding_stages = [stages[str(embedding.stage)] for embedding in embeddings]
            stages[HEAD] = LinearProbeHead(
                [branch.name for branch in branches], embedding_stages, task.output_width
            )
        super().__init__(branches, stages, embeddings)

    def list_neck_parameters(self) -> list[str]:
        return [
            name
            for stage_name, stage in self.stages.items()
            if isinstance(stage, Neck)
            for name, _ in stage.named_parameters(stage_name)
        ]

    def zero_bilinear_terms(self) -> None:
        """They stay zero in training: with all factors zero, so is every gradient."""
        for module in self.modules():
            if isinstance(module, _BilinearTerm):
                for parameter in module.parameters():
                    nn.init.zeros_(parameter)

    def set_dropout(self, neck_dropout: float, modality_dropout: float) -> None:
        for module in self.modules():
            if isinstance(module, Neck):
                module.set_dropout(neck_dropout)
            elif isinstance(module, _MLPFusion):
                module.modality_dropout = modality_dropout


def _build_fusion(
    pair: Sequence[Branch],
    projections: Mapping[str, nn.Linear],
    settings: ConFuSettings,
    sources: EncoderSources,
) -> nn.Module:
    first, second = pair
    if not settings.fusion_weight:
        return _SumFusion(projections[first.name], projections[second.name])
    for name, rotation in (
        (f"{first.name}_{second.name}", 0),
        (f"{second.name}_{first.name}", first.width),
    ):
        if isinstance(module := sources.get(name), nn.Module):
            return _CustomFusion(module, first.width + second.width, rotation)
    return _MLPFusion(first.width, second.width, settings.bilinear_rank)
