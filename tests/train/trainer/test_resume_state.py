import zlib

import pytest
import torch

from mmedge import MmedgeError
from mmedge.train.trainer.feature_cache import truncate_to_valid_batches
from mmedge.train.trainer.state_file import read_state_file, write_state_file


def test_one_flipped_bit_anywhere_in_the_state_is_a_checksum_error(tmp_path):
    path, tensors = tmp_path / "state", {"0/step": torch.tensor(3.0), "w": torch.eye(2).bfloat16()}
    write_state_file(path, tensors, "[13, 0.5]")
    actual, progress = read_state_file(path)
    assert progress == "[13, 0.5]" and all(actual[name].equal(tensors[name]) for name in tensors)
    content = path.read_bytes()
    for offset, byte in enumerate(content):
        path.write_bytes(content[:offset] + bytes([byte ^ 1]) + content[offset + 1 :])
        with pytest.raises(MmedgeError, match="does not match its checksum"):
            read_state_file(path)


@pytest.mark.parametrize(
    ("features", "checksum_count", "expected"),
    [(b"aabbcc", 3, 3), (b"aabbc", 3, 2), (b"aaBbcc", 3, 1), (b"aabbcc", 2, 2)],
)
def test_cached_features_are_kept_up_to_the_first_damaged_batch(
    features, checksum_count, expected, tmp_path
):
    checksums = [zlib.crc32(batch).to_bytes(4) for batch in (b"aa", b"bb", b"cc")]
    (path := tmp_path / "features").write_bytes(features)
    (checksum_path := tmp_path / "checksums").write_bytes(b"".join(checksums[:checksum_count]))
    with path.open("ab+") as file, checksum_path.open("ab+") as checksum_file:
        assert truncate_to_valid_batches(file, checksum_file, 2) == expected
    assert path.read_bytes() == b"aabbcc"[: 2 * expected]
    assert checksum_path.read_bytes() == b"".join(checksums[:expected])
