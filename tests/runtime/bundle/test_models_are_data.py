import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import mmedge
from mmedge.runtime.bundle.record import add_checksum
from mmedge.runtime.system.atomic_files import compute_checksum
from tests.support.forking import run_in_child


@pytest.fixture
def model_copy(request, tmp_path):
    return shutil.copytree(request.getfixturevalue(request.param), tmp_path / "model")


def update_checksums(directory, modify_fields=lambda fields: None):
    """Make the checksums valid again, as a deliberate edit of the model would."""
    (record_path,) = (
        path for path in directory.glob("*.json") if path.stem in ("manifest", "checkpoint")
    )
    fields = json.loads(record_path.read_text())
    fields["checksums"] = {name: compute_checksum(directory / name) for name in fields["checksums"]}
    modify_fields(fields)
    record_path.write_text(json.dumps(add_checksum(fields)))


@pytest.mark.parametrize("model_copy", ["checkpoint", "bundle"], indirect=True)
def test_a_truncated_modified_or_newer_file_is_reported(model_copy):
    for file in sorted(model_copy.iterdir()):
        original = file.read_bytes()
        modified = original.replace(b"express", b"exprezz", 1)
        for corrupted in (
            original[:-2],
            modified if modified != original else original[:-1] + b"?",
        ):
            file.write_bytes(corrupted)
            with pytest.raises(mmedge.MmedgeError, match=f"{file.name}.* (truncated|modified)"):
                mmedge.load(model_copy)
        file.write_bytes(original)
    update_checksums(model_copy, lambda fields: fields.update(format_version=99))
    with pytest.raises(mmedge.MmedgeError, match=r"format version 99.* Upgrade"):
        mmedge.load(model_copy)


@pytest.mark.parametrize("model_copy", ["bundle"], indirect=True)
def test_a_bundle_cannot_reference_a_file_outside_its_directory(model_copy, tmp_path):
    weights, outside = model_copy / "head.cpu.onnx.data", tmp_path / "outside"
    weights.rename(outside)
    weights.symlink_to(outside)
    with pytest.raises(mmedge.MmedgeError, match="is a link"):
        mmedge.load(model_copy)
    weights.unlink()
    shutil.copy(outside, weights)
    graph = onnx.load(model_copy / "head.cpu.onnx", load_external_data=False)
    for entry in (entry for tensor in graph.graph.initializer for entry in tensor.external_data):
        entry.value = "../outside" if entry.key == "location" else entry.value
    (model_copy / "head.cpu.onnx").write_bytes(graph.SerializeToString())
    update_checksums(model_copy)
    with pytest.raises(mmedge.MmedgeError, match="cannot load"):
        mmedge.load(model_copy, device="cpu")
    update_checksums(
        model_copy,
        lambda fields: fields["checksums"].update({"../outside": compute_checksum(outside)}),
    )
    with pytest.raises(mmedge.MmedgeError, match="damaged"):
        mmedge.load(model_copy)


@pytest.mark.parametrize("model_copy", ["bundle"], indirect=True)
def test_a_pickle_in_a_bundle_is_not_run(model_copy, tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with np.load(model_copy / "head.test.npz") as arrays:
        np.savez(
            model_copy / "head.test.npz", **dict.fromkeys(list(arrays), np.array([PicklePayload()]))
        )
    update_checksums(model_copy)
    with pytest.raises(mmedge.MmedgeError, match="not a file of plain arrays"):
        mmedge.load(model_copy)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["bundle", "checkpoint"])
def test_loading_opens_only_the_models_files_and_no_connection(name, request):
    directory, opened_paths = request.getfixturevalue(name), []

    def audit_event(event, arguments):
        assert event not in ("pickle.find_class", "socket.connect"), arguments
        if event == "open" and isinstance(arguments[0], str | os.PathLike):
            opened_paths.append(Path(os.fspath(arguments[0])))

    def load_with_audit():
        sys.addaudithook(audit_event)  # A hook cannot be removed.
        mmedge.load(directory, device="cpu")
        nearby_paths = (path for path in opened_paths if path.is_relative_to(directory.parent))
        assert {path.parent for path in nearby_paths} == {directory}

    assert run_in_child(load_with_audit) == 0


def test_telemetry_is_disabled_before_onnx_runtime_is_imported(bundle):
    script = """
import os, sys
def audit_event(event, arguments):
    assert event not in ("pickle.find_class", "socket.connect"), arguments
    if event == "import" and arguments[0] == "onnxruntime":
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
sys.addaudithook(audit_event)
import mmedge
mmedge.load(sys.argv[1], device="cpu")
"""
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "-c", script, bundle], env=env, check=True)
