"""Tests PyTorch on the device named by its argument, in a subprocess of `mmedge info`."""

import sys
from importlib.util import find_spec

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.system.extras import format_install_command, require_extra


def _check_device(name: str) -> None:
    with require_extra("train", "A checkpoint"):
        import torch

        from mmedge.train.torch_backend.devices import resolve_device
    if name == "cuda" and not torch.cuda.is_available():
        raise MmedgeError(
            f"PyTorch {torch.__version__} finds no GPU. If there is one, install the build for "
            "its driver's CUDA version from pytorch.org."
        )
    if not find_spec("transformers"):
        raise MmedgeError(f"transformers is not installed. Run: {format_install_command('train')}")
    identity = torch.eye(2, device=resolve_device(name))
    if not torch.equal(identity @ identity, identity):
        raise MmedgeError(f"PyTorch {torch.__version__} computed an incorrect matmul on {name}.")


if __name__ == "__main__":
    try:
        _check_device(sys.argv[1])
    except (MmedgeError, RuntimeError) as error:
        sys.exit(" ".join(str(error).split()))
