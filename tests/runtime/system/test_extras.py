import json
import sys

import pytest

from mmedge.runtime.system.extras import format_fresh_install_command, format_install_command


@pytest.fixture
def install_packages(tmp_path, monkeypatch):
    """Replaces the installed distributions with mmedge and the named ones."""

    def install(*names):
        for name in (*names, "mmedge"):
            (directory := tmp_path / f"{name.replace('-', '_')}-1.dist-info").mkdir()
            (directory / "METADATA").write_text(
                f"Name: {name}\nVersion: 1\n"
                'Requires-Dist: mmedge[cpu]; extra == "openvino"\n'
                'Requires-Dist: openvino>=2; extra == "openvino"\n'
            )
        monkeypatch.setattr(sys, "path", [str(tmp_path)])
        return directory

    return install


@pytest.mark.parametrize(
    ("installed", "extra", "expected"),
    [
        ([], "serve", "mmedge[cpu,serve]"),
        (["onnxruntime"], "openvino", "mmedge[openvino]"),
        (["onnxruntime-gpu"], "train", "mmedge[train]"),
        (["onnxruntime-gpu"], "openvino", "openvino>=2"),
    ],
)
def test_the_advice_adds_onnxruntime_only_if_there_is_none(
    installed, extra, expected, install_packages
):
    install_packages(*installed)
    command = format_install_command(extra)
    assert sys.executable in command and command.split('"')[1:] == [expected, ""]


def test_the_advice_for_a_new_environment_names_the_origin(install_packages, tmp_path):
    record_path, vcs = install_packages() / "direct_url.json", {"vcs": "git", "commit_id": "abc"}
    for origin, expected in (
        ({"url": tmp_path.as_uri()}, f" @ {tmp_path.as_uri()}"),
        ({"url": (tmp_path / "deleted.whl").as_uri()}, ""),
        ({"url": "file:///clone", "vcs_info": vcs}, " @ git+file:///clone@abc"),
    ):
        record_path.write_text(json.dumps(origin))
        assert format_fresh_install_command("gpu") == f'pip install "mmedge[gpu]{expected}"'
