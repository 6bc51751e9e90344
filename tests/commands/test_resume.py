import shutil

import numpy as np
import pandas
import pytest

from mmedge.runtime.pipeline import Pipeline
from tests.support.fault_injection import run_until_killed


@pytest.fixture
def build_arguments(bundle, parcels, tmp_path):
    """Returns the arguments of a command on a table with one failed row and some warnings."""
    table = tmp_path / "t.csv"
    text = parcels.read_text().replace("00003.jpg", "gone.jpg")
    table.write_text(text.replace(",north,", ",unseen,"))

    def build(name, subcommand="predict"):
        options = "--media-root", parcels.parent, "--batch-size", 50
        keep_option = () if name.endswith(".npy") else ("--keep", "parcel_id")
        return subcommand, bundle, table, "-o", tmp_path / name, *options, *keep_option

    return build


@pytest.mark.parametrize(
    ("subcommand", "name"), [("predict", "o.csv"), ("predict", "o.parquet"), ("embed", "o.npy")]
)
def test_a_run_that_is_killed_twice_gives_the_uninterrupted_runs_file(
    subcommand, name, build_arguments, cli, tmp_path
):
    uninterrupted = cli(*build_arguments(f"expected-{name}", subcommand), status=3)
    run_until_killed(Pipeline.run, 3, *build_arguments(name, subcommand))
    run_until_killed(Pipeline.run, 4, *build_arguments(name, subcommand), "--resume")
    assert not (tmp_path / name).exists()
    resumed = cli(*build_arguments(name, subcommand), "--resume", status=3)
    assert "Resuming after row 250." in resumed.stderr
    summary = uninterrupted.stderr[uninterrupted.stderr.index("Row 4: ") :]
    assert "an unseen category" in summary and resumed.stderr.endswith(summary)
    assert (tmp_path / name).read_bytes() == (tmp_path / f"expected-{name}").read_bytes()
    assert {path.name for path in tmp_path.iterdir()} == {"t.csv", name, f"expected-{name}"}


def test_a_truncated_or_corrupt_resume_log_loses_and_duplicates_no_row(
    build_arguments, cli, tmp_path
):
    cli(*build_arguments("expected.csv"), status=3)
    run_until_killed(Pipeline.run, 5, *build_arguments("o.csv"))
    resume_log, rng = tmp_path / "o.csv.resume", np.random.default_rng(0)
    log_bytes = resume_log.read_bytes()
    for offset in (0, 9, *rng.integers(60, len(log_bytes), 4)):
        for tail in {b"", bytes(len(log_bytes) - offset) if offset > 9 else b""}:
            (tmp_path / "o.csv").unlink(missing_ok=True)
            resume_log.write_bytes(log_bytes[:offset] + tail)
            cli(*build_arguments("o.csv"), "--resume", status=3)
            assert (tmp_path / "o.csv").read_text() == (tmp_path / "expected.csv").read_text()


def test_rows_that_changed_are_recomputed_at_any_batch_size(build_arguments, cli, tmp_path):
    run_until_killed(Pipeline.run, 5, *build_arguments("o.csv"))
    frame = pandas.read_csv(tmp_path / "t.csv", dtype=str)
    frame.loc[120, "weight_kg"] = "79"
    frame.drop(170).to_csv(tmp_path / "t.csv", index=False)
    result = cli(*build_arguments("o.csv"), "--resume", "--batch-size", 7, status=3)
    assert "changed after its first 100 rows" in result.stderr
    cli(*build_arguments("expected.csv"), status=3)
    actual, expected = (pandas.read_csv(tmp_path / name) for name in ("o.csv", "expected.csv"))
    pandas.testing.assert_frame_equal(actual, expected, atol=1e-4)


def test_only_the_same_run_resumes_and_no_other_file_is_touched(
    build_arguments, cli, parcels, tmp_path
):
    run_until_killed(Pipeline.run, 2, *build_arguments("o.csv"), is_new_interpreter=True)
    shutil.copytree(parcels.parent / "photos", tmp_path / "photos")
    result = cli(*build_arguments("o.csv"), "--resume", "--media-root", tmp_path, status=1)
    assert "other options" in result.stderr
    assert "Resuming after row 50" in cli(*build_arguments("o.csv"), "--resume", status=3).stderr
    assert "pass --overwrite" in cli(*build_arguments("o.csv"), "--resume", status=1).stderr
    (tmp_path / "user.csv.resume").write_text("user data")
    assert "not a resume log" in cli(*build_arguments("user.csv"), status=1).stderr
    assert (tmp_path / "user.csv.resume").read_text() == "user data"
    assert "Add -o" in cli(*build_arguments("o.csv")[:3], "--resume", status=1).stderr


def test_a_run_does_not_resume_in_another_precision(checkpoint, parcels, cli, tmp_path):
    arguments = "predict", checkpoint, parcels, "-o", tmp_path / "o.csv", "--batch-size", 200
    run_until_killed(Pipeline.run, 2, *arguments)
    assert "other options" in cli(*arguments, "--resume", "--precision", "bf16", status=1).stderr


def test_a_restored_file_is_read_and_a_newer_output_is_kept(
    build_arguments, cli, tmp_path, parcels
):
    photos = shutil.copytree(parcels.parent / "photos", tmp_path / "photos")
    arguments = *build_arguments("o.csv"), "--media-root", tmp_path, "--resume"
    run_until_killed(Pipeline.run, 3, *arguments)
    shutil.copy(photos / "00003.jpg", photos / "gone.jpg")
    (tmp_path / "o.csv").write_text("user data")
    assert "pass --overwrite" in cli(*arguments, status=1).stderr
    assert "Answered 400 of 400" in cli(*arguments, "--overwrite").stderr
