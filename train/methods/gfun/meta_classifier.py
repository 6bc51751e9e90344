"""The second-tier model: one model over the outputs of all views, for all languages."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.train.methods.gfun.settings import AggregationPolicy
from mmedge.train.stage import DistillationPolicy, Stage, get_head_input_axes
from mmedge.train.tasks import TaskLoss


class MetaClassifier(Stage):
    """A view's evidence is its relative logits: for classes, the log of posterior over prior.

    An uninformative view, such as one trained on a few rows of a language, thus has little effect.
    """

    # The views overfit the training rows, and this head is fitted to out-of-fold posteriors. A
    # refit would overweight them, and unless they are dropped a student gets no training signal.
    distillation_policy = DistillationPolicy(branch_dropout=1.0, allows_refit=False)

    def __init__(
        self,
        view_names: Sequence[str],
        loss: TaskLoss,
        policy: AggregationPolicy,
        weighs_views: bool,
    ) -> None:
        super().__init__()
        self.inputs, self.policy = get_head_input_axes(view_names), policy
        self.averages_posteriors = policy == "mean" and not weighs_views
        self.loss, self.outputs = loss, (loss.task.output_name,)
        view_count, width = len(view_names), loss.task.output_width
        self.frequencies = nn.Buffer(torch.ones(width) / width)  # The outputs of the prior.
        # [u, v]: the log of the factor that scales view v's weight when view u is present.
        self.trust = nn.Parameter(torch.zeros(view_count, view_count))
        self.mixing = nn.Parameter(
            torch.zeros(width * (1 if policy == "mean" else view_count), width)
        )
        self.bias = nn.Parameter(torch.zeros(width))
        self.scale = nn.Buffer(
            torch.ones(loss.scale_shape)
        )  # Calibration, set at the end of training.
        self.shift = nn.Buffer(torch.zeros(width))

    def compute_logits(self, posteriors: Tensor, view_mask: Tensor) -> Tensor:
        """Return the relative logits.

        posteriors: [B, views, width]. view_mask: [B, views], 1 if the view is present, else 0.
        """
        view_count = view_mask.sum(1, keepdim=True).clamp_min(1.0)
        if self.averages_posteriors:  # Offsets from the prior, which a row without views gets.
            offsets = (view_mask[..., None] * (posteriors - self.frequencies)).sum(1) / view_count
            mean = self.loss.compute_evidence(self.frequencies + offsets, self.frequencies)
            return mean + mean @ self.mixing + self.bias
        evidence = self.loss.compute_evidence(posteriors, self.frequencies)
        # 1/sqrt(n) is between the weight for n identical views, 1/n, and independent views, 1.
        base_weights = view_mask / view_count.sqrt()
        weighted = (base_weights * (view_mask @ self.trust).exp())[..., None] * evidence
        mean = weighted.sum(1)
        aggregate = mean if self.policy == "mean" else weighted.flatten(1)
        return mean + aggregate @ self.mixing + self.bias

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        """`inputs` are each view's posteriors and then its index."""
        pairs = list(zip(inputs[::2], inputs[1::2], strict=True))
        prior = self.frequencies[None]  # The posteriors at index 0, for a missing view.
        posteriors = [F.embedding(index, torch.cat([prior, vectors])) for vectors, index in pairs]
        view_mask = torch.stack([index for _, index in pairs], 1).float().clamp_max(1.0)
        logits = self.compute_logits(torch.stack(posteriors, 1), view_mask)
        return (self.loss.to_outputs(logits * self.scale + self.shift),)
