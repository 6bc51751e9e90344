"""A training run's dataset, device and directories."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from mmedge.runtime.errors import MmedgeError
from mmedge.train.data.dataset import Dataset

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingRun:
    dataset: Dataset
    checkpoint_directory: Path  # The checkpoint that is being written.
    resume_directory: Path  # The state that an interrupted run resumes from.
    device: torch.device


def find_resume_directories(output: Path) -> list[Path]:
    """The saved states of the interrupted runs that were writing `output`."""
    candidates = output.parent.glob("*.resume")
    return [path for path in candidates if path.stem.rpartition(".")[0] == output.name]


def resolve_resume_directory(output: Path, resume: bool, run_config: str, dataset: Dataset) -> Path:
    """The name has a hash of `run_config` and the rows, so only an identical run resumes from it.

    That run does so even without `resume`: restarting would only repeat the same steps.
    """
    rows = dataset.splits.digest + dataset.groups.tobytes() + dataset.targets.tobytes()
    digest = hashlib.sha256(run_config.encode() + rows)
    directory = output.with_name(f"{output.name}.{digest.hexdigest()[:12]}.resume")
    if resume and not directory.exists():
        if mismatched := find_resume_directories(output):
            raise MmedgeError(
                f"{mismatched[0]} was saved with other rows or settings. Resume with the same "
                "table and options, or leave out --resume to restart."
            )
        log.info("There is no saved state to resume from, so training starts at step 0.")
    return directory
