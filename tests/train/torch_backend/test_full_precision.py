import pytest
import torch

import mmedge
from mmedge.train.torch_backend.full_precision import use_full_precision
from tests.support.predictions import compute_match_rate


@pytest.fixture
def host_allows_tf32():
    torch.backends.fp32_precision = "tf32"
    yield
    torch.backends.fp32_precision = "none"


def test_the_hosts_tf32_is_disabled_until_the_last_overlapping_call_ends(host_allows_tf32):
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    first, second = use_full_precision("cuda"), use_full_precision("cuda")
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert [setting.fp32_precision for setting in settings] == ["ieee", "ieee"]
    second.__exit__(None, None, None)
    assert [setting.fp32_precision for setting in settings] == ["tf32", "tf32"]
    torch.backends.fp32_precision = "none"  # Restores the defaults.
    assert not torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32


def test_a_cpu_run_leaves_the_gpus_settings_readable():
    expected = torch.backends.cudnn.allow_tf32
    with use_full_precision("cpu"):
        assert torch.backends.cudnn.allow_tf32 == expected


def test_a_checkpoint_stays_in_fp32_inside_the_hosts_autocast(checkpoint, rows):
    model = mmedge.load(checkpoint, device="cpu")
    with torch.autocast("cpu", torch.bfloat16):
        actual = model.predict(rows[:9])
    assert compute_match_rate(actual, model.predict(rows[:9]), 0) == 1
