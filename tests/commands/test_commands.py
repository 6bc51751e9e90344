import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pandas
import pytest

from mmedge.commands.profile import profile
from mmedge.runtime.backends.probe import probe_in_subprocess
from mmedge.runtime.backends.selection import get_backend_error
from mmedge.runtime.tables.table_reader import TableReader
from tests.support.budget_search import use_short_head_refit

without_gpu = pytest.mark.skipif(
    not get_backend_error("tensorrt", "gpu"), reason="TensorRT works here"
)


def test_the_demo_trains_exports_predicts_and_profiles(cli, encoder, monkeypatch):
    (seconds_option,) = (option for option in profile.params if option.name == "seconds")
    monkeypatch.setattr(seconds_option, "default", 0)
    encoders = ["--text-encoder", encoder("distilbert"), "--image-encoder", encoder("clip")]
    with use_short_head_refit():
        result = cli("demo", *encoders, "--time-limit", 1)
    assert "Budget: 1 " in result.stdout and "(240 independent)" in result.stdout
    assert result.stderr.count("Verified:") >= 2
    assert "parcel_id,route,prediction,confidence" in result.stdout and "rows/s" in result.stdout


def test_a_checkpoint_accepts_a_precision_and_a_bundle_rejects_one(
    cli, checkpoint, bundle, parcels
):
    fp32, fp16 = (
        pandas.read_csv(io.StringIO(cli("predict", checkpoint, parcels, *options).stdout))
        for options in (["--device", "cpu"], ["--device", "cpu", "--precision", "FP16"])
    )
    assert 1e-6 < (fp32["confidence"] - fp16["confidence"]).abs().quantile(0.9) < 1e-3
    assert (fp32["prediction"] == fp16["prediction"]).mean() > 0.99
    for command in ("predict", "evaluate", "profile"):
        result = cli(command, bundle, parcels, "--precision", "fp16", status=1)
        assert "precision was set at export" in result.stderr


def test_a_precision_that_would_change_nothing_is_rejected(cli, tmp_path):
    table = tmp_path / "t.csv"
    pandas.DataFrame([{"x": i * 0.37, "y": i > 30} for i in range(60)]).to_csv(table, index=False)
    cli("train", table, "--label", "y", "--epochs", 1, "-o", tmp_path / "c")
    result = cli("predict", tmp_path / "c", table, "--precision", "bf16", status=1)
    assert "no pretrained encoder to run in bf16" in result.stderr


def test_evaluate_finds_the_test_rows_of_a_sorted_converted_or_extended_table(
    cli, checkpoint, bundle, parcels, tmp_path
):
    def run_evaluate(model, table, *options):
        arguments = (model, table, "--json", "--media-root", parcels.parent, *options)
        return json.loads(cli("evaluate", *arguments).stdout)

    expected = run_evaluate(checkpoint, parcels)
    assert expected["rows"] == 60 and expected["balanced_accuracy"] > 0.6
    frame = pandas.read_csv(parcels, parse_dates=["posted"]).sort_values("weight_kg")
    frame.to_parquet(tmp_path / "sorted.parquet")
    assert run_evaluate(bundle, tmp_path / "sorted.parquet")["confusion"] == expected["confusion"]
    pandas.concat([frame, frame[:7].assign(weight_kg=999)]).to_csv(tmp_path / "longer.csv")
    for options, row_count in (([], 67), (["--part", "test"], 60), (["--part", "all"], 407)):
        assert run_evaluate(bundle, tmp_path / "longer.csv", *options)["rows"] == row_count


@pytest.mark.parametrize("name", ["o.csv", "o.TSV.gz", "o.jsonl", "o.parquet"])
def test_predict_writes_each_format(name, cli, bundle, model, parcels, tmp_path):
    cli("predict", bundle, parcels, "-o", tmp_path / name, "--keep", "parcel_id")
    table = TableReader(tmp_path / name).read_all().columns
    assert table["parcel_id"][:2] == ["00000", "00001"]
    assert list(table["prediction"]) == model.predict(parcels)["prediction"].to_pylist()


def test_a_failed_row_gives_status_3_and_a_formula_is_escaped(cli, bundle, tmp_path):
    lines = ["id,photo,note,weight_kg,depot,posted", "=1+1,,hurry,3,,", ",,,,,", "-7,no.png,,,,"]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    result = cli("predict", bundle, tmp_path / "t.csv", "--keep", "id", status=3)
    valid, failed = csv.DictReader(io.StringIO(result.stdout))
    assert (valid["id"], valid["error"]) == ("'=1+1", "")
    assert (failed["id"], failed["prediction"]) == ("-7", "")


def test_info_describes_a_bundle_a_checkpoint_and_the_backends(cli, checkpoint, bundle):
    assert "FP16 rounding emulated" in cli("info", bundle).stdout
    assert json.loads(cli("info", checkpoint, "--json").stdout)["history"][4]["epoch"] == 5
    backends = json.loads(cli("info", "--json").stdout)["backends"]
    states = {(row["backend"], row["for"]): row["state"] for row in backends}
    assert states["onnxruntime", "cpu"] == states["torch", "checkpoints"] == "works"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os; os.abort()", "It crashed with SIGABRT."),
        (
            "raise ImportError('libcudart')",
            "ONNX Runtime is installed but failed to load: libcudart",
        ),
        (
            "raise OSError('libonnxruntime.so is truncated')",
            "OSError: libonnxruntime.so is truncated",
        ),
    ],
)
def test_info_survives_a_backend_that_fails_on_import(source, expected, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert probe_in_subprocess("mmedge.runtime.backends.probe", "onnxruntime", "cpu") == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train gone.csv --label route -o out", "gone.csv does not exist"),
        ("train {parcels} --label way -o out", "no column 'way'"),
        ("train one.csv --label y -o out", "only one class"),
        ("train {parcels} --label route --k 1 -o out", "--k is 1"),
        ("train {parcels} --label route --text-encoder ./gone -o out", "Cannot load the encoder"),
        ("train {parcels} --label route -o {checkpoint}", "pass --overwrite"),
        ("train {parcels} --label route -o . --overwrite", "is not a model of this kind"),
        ("export {checkpoint} -o {bundle}", "pass --overwrite"),
        ("export {checkpoint} -o {checkpoint} --overwrite", "is not a model of this kind"),
        ("export {checkpoint} -o out --data one.csv", "no column 'photo'"),
        ("predict {bundle} one.csv -o out.csv", "no column"),
        ("predict {bundle} {parcels} -o one.csv", "pass --overwrite"),
        ("predict {bundle} one.csv -o one.csv --overwrite", "own input"),
        ("predict {bundle} {parcels} -o out.xls", "expected .csv"),
        ("predict gone {parcels}", "gone does not exist"),
        ("predict {checkpoint} {parcels} --backend tensorrt", "runs only on torch"),
        pytest.param("predict {bundle} {parcels} --backend tensorrt", "GPU", marks=without_gpu),
        pytest.param("export {checkpoint} -o out --backend tensorrt", "GPU", marks=without_gpu),
    ],
)
def test_a_usage_error_prints_one_message_and_changes_no_file(
    command, message, cli, parcels, checkpoint, bundle, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("one.csv").write_text("x,y\n1,a\n2,a\n")
    arguments = command.format(parcels=parcels, checkpoint=checkpoint, bundle=bundle).split()
    result = cli(*arguments, status=1)
    assert message in result.stderr and result.stderr.count("Error:") == 1 and not result.stdout
    assert [path.read_text() for path in tmp_path.iterdir()] == ["x,y\n1,a\n2,a\n"]


def test_the_cli_imports_its_large_dependencies_lazily():
    script = (
        "import sys, mmedge.commands.main; print({'numpy', 'pyarrow', 'rich'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
