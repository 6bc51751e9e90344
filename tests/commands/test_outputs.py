"""However a command is interrupted, the previous output stays intact and the next run works."""

import csv
import io
import json
import os
import pty
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pandas
import pytest

import mmedge
from mmedge.runtime.backends.cache import read_cache_entry, write_cache_entry
from mmedge.runtime.system import atomic_files
from mmedge.runtime.system.atomic_files import OutputLockedError, atomic_write, compute_checksums
from tests.support.fault_injection import run_until_killed

ESCAPE_CODES = "\x1b]0;title\x07\x1b[31m[bold]red"


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """A table with terminal escape codes in its names, and each command's output for it."""
    directory = tmp_path_factory.mktemp("template")
    rows = [
        {"x": i * 0.37, ESCAPE_CODES: "ab"[i % 2], "y": [f"={ESCAPE_CODES}", "b"][i > 30]}
        for i in range(60)
    ]
    pandas.DataFrame(rows).to_csv(directory / "t.csv", index=False)
    mmedge.train_model(directory / "t.csv", directory / "m.ckpt", label="y", epochs=1)
    mmedge.export_bundle(directory / "m.ckpt", directory / "m.bundle", target="cpu")
    (directory / "o.parquet").write_text("previous")
    return directory


@pytest.fixture
def work_directory(template_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "work"))
    return tmp_path / "work"


COMMANDS = {
    "m.ckpt": "train t.csv --label y --epochs 2 -o m.ckpt --overwrite",
    "m.bundle": "export m.ckpt --target cpu --verify-rows 9 -o m.bundle --overwrite",
    "o.parquet": "predict m.bundle t.csv --batch-size 9 -o o.parquet --overwrite",
}


def read_content(path):
    return compute_checksums(path) if path.is_dir() else path.read_bytes()


@contextmanager
def limit_file_size(max_bytes):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_kill_or_a_full_disk_leaves_the_previous_output(name, work_directory, cli):
    original_paths, command = set(work_directory.iterdir()), COMMANDS[name].split()
    previous = read_content(work_directory / name)
    for max_bytes in (100, 1500):
        with limit_file_size(max_bytes):
            assert "too large" in cli(*command, status=1).stderr
        assert read_content(work_directory / name) == previous
    run_until_killed(atomic_files._get_path_state, 1 if name == "m.ckpt" else 2, *command)
    assert read_content(work_directory / name) == previous
    cli(*command)
    assert read_content(work_directory / name) != previous
    assert set(work_directory.iterdir()) == original_paths
    assert len(mmedge.load("m.bundle").predict("t.csv")) == 60


def test_a_bundle_prefers_the_cpu_backend_that_it_was_exported_for(work_directory):
    assert mmedge.load("m.bundle").backend == "onnxruntime"
    mmedge.export_bundle("m.ckpt", "o.bundle", target="cpu", backend="openvino", verify_rows=9)
    assert mmedge.load("o.bundle").backend == "openvino"


@pytest.mark.parametrize("has_atomic_exchange", [True, False])
def test_a_kill_at_any_step_of_replacing_a_directory_leaves_one_version(
    has_atomic_exchange, tmp_path, monkeypatch
):
    """A child process exits at its n-th file system call, for every n."""
    if not has_atomic_exchange:
        monkeypatch.setattr(atomic_files, "_swap_directories", lambda *paths: False)
    path = tmp_path / "out"

    def write_directory(text):
        with atomic_write(path) as directory:
            directory.mkdir()
            for name in "ab":
                (directory / name).write_text(text)

    def build_exit_hook(countdown):
        def exit_on_last_call(frame, event, function):
            file_system_calls = ("mkdir", "rename", "replace", "unlink", "rmdir", "fsync", "open")
            if event == "c_call" and function.__name__ in file_system_calls and not next(countdown):
                os._exit(1)

        return exit_on_last_call

    for step in range(200):
        write_directory("old")
        if not (child_pid := os.fork()):
            try:
                sys.setprofile(build_exit_hook(iter(range(step, -1, -1))))
                write_directory("new")
            finally:
                os._exit(0)
        has_finished = os.waitpid(child_pid, 0)[1] == 0
        if not has_atomic_exchange:  # The next run, even a failing one, restores the backup.
            with suppress(KeyError), atomic_write(path):
                raise KeyError
        assert (path / "a").read_text() == (path / "b").read_text()
        if has_finished:
            break
    assert 10 < step < 199 and (path / "a").read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


def test_concurrent_runs_do_not_mix_their_outputs(work_directory, cli):
    previous = read_content(work_directory / "m.bundle")
    with pytest.raises(KeyError), atomic_write(work_directory / "m.bundle"):
        assert "Another run is writing" in cli(*COMMANDS["m.bundle"].split(), status=1).stderr
        raise KeyError
    assert read_content(work_directory / "m.bundle") == previous

    def write_outputs(writer_index):
        write_cache_entry(work_directory / "a.engine", bytes([writer_index]) * 100_000)
        with suppress(OutputLockedError), atomic_write(work_directory / "shared") as directory:
            directory.mkdir()
            for name in "abc":
                (directory / name).write_text(str(writer_index))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_outputs, range(200)))
    assert len(set(read_cache_entry(work_directory / "a.engine"))) == 1
    checksums = read_content(work_directory / "shared")
    assert list(checksums.values()) == [checksums["a"]] * 3


def test_nothing_that_mmedge_did_not_write_is_replaced(work_directory, cli):
    (work_directory / "site").mkdir()
    (work_directory / "site" / "manifest.json").write_text(json.dumps({"name": "a web app"}))
    assert "is not a model" in cli("export", "m.ckpt", "-o", "site", "--overwrite", status=1).stderr
    shutil.copy("t.csv", "m.ckpt")
    command = COMMANDS["m.ckpt"].replace("t.csv", "m.ckpt/t.csv")
    assert "also holds ['t.csv']" in cli(*command.split(), status=1).stderr
    (work_directory / "link.csv").symlink_to("t.csv")
    for subcommand, option, output in (
        ("predict", "-o", "link.csv"),
        ("profile", "--html", "t.csv"),
    ):
        result = cli(subcommand, "m.bundle", "t.csv", option, output, "--overwrite", status=1)
        assert "own input" in result.stderr
    with (
        pytest.raises(mmedge.MmedgeError, match="in the meantime"),
        atomic_write(work_directory / "new") as file,
    ):
        file.write_text("staged")
        (work_directory / "new").write_text("concurrent")
    assert (work_directory / "new").read_text() == "concurrent"


def test_users_text_sends_no_escape_code_to_a_terminal(work_directory, cli):
    commands = [
        "train t.csv --label y --epochs 1 -o new.ckpt",
        "info m.bundle",
        "evaluate m.bundle t.csv",
    ]
    results = [cli(*command.split()) for command in commands]
    for result in (*results, cli("info", ESCAPE_CODES, status=1)):
        assert "\x07" not in result.output and r"\x1b[31m[bold]red" in result.output
    controller_fd, terminal_fd = pty.openpty()
    first_lines = (work_directory / "t.csv").read_text().split("\n")[:2]
    (work_directory / "one.csv").write_text("\n".join(first_lines))
    command = sys.executable, "-m", "mmedge", "predict", "m.bundle", "one.csv", "--keep", "y"
    subprocess.run(command, stdout=terminal_fd, check=True)
    output = os.read(controller_fd, 10_000).decode()
    assert "\x1b" not in output and r"\x1b[31m" in output


def test_users_text_starts_no_formula_or_row_in_a_spreadsheet(work_directory, cli):
    ids = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", "a\r=1+1", "a\n=1+1", "-5"]
    lines = [json.dumps({"id": cell, "x": 1, ESCAPE_CODES: "a"}) for cell in ids]
    (work_directory / "t.jsonl").write_text("\n".join(lines))
    cli("predict", "m.bundle", "t.jsonl", "--keep", "id", "-o", "o.csv")
    _, *rows = csv.reader(io.StringIO((work_directory / "o.csv").read_bytes().decode(), newline=""))
    assert [row[0] for row in rows] == [f"'{cell}" for cell in ids[:5]] + ids[5:]
    assert {row[1] for row in rows} <= {f"'={ESCAPE_CODES}", "b"}
