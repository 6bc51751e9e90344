import shutil

import numpy as np
import pytest

from mmedge import MmedgeError
from mmedge.runtime.tables.row_parsing import iter_parsed_batches
from mmedge.runtime.tables.table_reader import ReadOptions, TableReader
from mmedge.train.data.column_inference import infer_column_kind
from mmedge.train.data.column_roles import ColumnRoles
from mmedge.train.data.dataset import read_dataset

LABELS = np.arange(120) % 3


def read_source(source, label, **roles):
    return read_dataset(TableReader(source), ColumnRoles(label, **roles), seed=0)


def count_splits_per_key(keys, splits):
    return len(set(zip(keys, splits.tolist(), strict=True))) / len(set(keys))


@pytest.mark.parametrize(
    ("name", "make_cell", "kind"),
    [
        ("price", lambda i: f"{i * 1.37:.2f}", "number"),
        ("price", lambda i: "N/A" if i % 2 else f"{i},5", "number"),
        ("zip", lambda i: f"0{i % 7}123", "category"),
        ("flag", lambda i: i % 2 == 0, "category"),
        ("colour", lambda i: ["red", "dark blue"][i % 2], "category"),
        ("when", lambda i: f"{i % 28 + 1} March 2024", "date"),
        ("when", lambda i: f"2024-03-{i % 28 + 1:02}T10:00:00Z", "date"),
        ("scan", lambda i: f"scans\\{i}.JPG", "image"),
        ("review", lambda i: f"it fits well {'x' * i}", "text"),
        ("shop_id", lambda i: i % 4, "category"),
        ("price", lambda i: "007" if i == 3 else f"{i}.25", "number"),
        ("time", lambda i: f"{i // 6:02}:{i % 6}5", "number"),
        ("subject", lambda i: f"about my order {'x' * i}", "text"),
        ("patient", lambda i: f"P{i // 4}", None),
        ("n", lambda i: str(i + 1), None),
        ("patientId", lambda i: i // 4, None),
        ("code", lambda i: f"A{i}-x", None),
        ("outcome", lambda i: ["low", "mid", "high"][i % 3], None),
        ("fold", lambda i: ["Train", "test"][i % 2], None),
        ("blank", lambda i: "", None),
    ],
)
def test_infer_column_kind(name, make_cell, kind):
    assert infer_column_kind(name, [make_cell(i) for i in range(120)], LABELS).kind == kind


def test_duplicate_images_and_long_texts_stay_in_one_split(rows, tmp_path):
    for i, row in enumerate(rows[:200]):
        row["photo"] = str(shutil.copy(rows[200 + i % 50]["photo"], tmp_path / f"{i}.jpg"))
    for i, row in enumerate(rows[300:]):
        row["note"] = f"A long complaint about parcel {i % 20}, pasted here several times over."
    splits = read_source(rows, "route").splits.parts
    assert count_splits_per_key([i % 50 for i in range(250)], splits[:250]) == 1
    assert count_splits_per_key([i % 20 for i in range(100)], splits[300:]) == 1


def test_repeated_id_groups_rows_even_when_ignored():
    table = [{"patient_id": i // 4, "x": i * 0.37, "y": i % 2} for i in range(200)]
    for kinds in ([], [("patient_id", None)]):
        dataset = read_source(table, "y", kinds=kinds)
        assert [column.name for column in dataset.columns] == ["x"]
        assert count_splits_per_key([i // 4 for i in range(200)], dataset.splits.parts) == 1


def test_flag_that_overlaps_a_rare_class_is_not_a_label_leak():
    labels = (np.arange(20_000) < 15).astype(int)
    assert (
        infer_column_kind("flag", [7 <= i < 20 for i in range(20_000)], labels).kind == "category"
    )


def test_training_conventions_apply_to_ambiguous_rows(tmp_path):
    lines = [f"{i},5;06.02.{2000 + i};{i % 2}\n" for i in range(40)]
    (tmp_path / "t.csv").write_text("n;day;y\n" + "".join(lines))
    table = TableReader(tmp_path / "t.csv", ReadOptions(date_order="mdy"))
    dataset = read_dataset(table, ColumnRoles("y"), seed=0)
    new_rows = [{"n": "7.141", "day": "06.02.2000"}, {"n": "2,5", "day": "12.25.2000"}]
    _, batch = next(iter_parsed_batches(TableReader(new_rows), dataset.columns, 2))
    assert list(batch.columns["n"]) == [7141, 2.5]
    assert batch.columns["day"][0] == dataset.rows.columns["day"][0] == 959904000  # 2 June 2000.


def test_no_emoji_image_appears_in_two_splits(public_data):
    table = public_data / "emoji-13lang" / "emoji.csv.gz"
    dataset = read_source(table, "label")
    kinds = {column.name: column.kind for column in dataset.columns}
    assert kinds == {"lang": "category", "image": "image", "name": "text", "text": "text"}
    contents = [dataset.media_info[image].content_hash for image in dataset.rows.columns["image"]]
    assert count_splits_per_key(contents, dataset.splits.parts) == 1
    np.testing.assert_allclose(
        np.bincount(dataset.splits.parts) / 20436, [0.7, 0.15, 0.15], atol=0.02
    )


@pytest.mark.parametrize(
    ("spellings", "classes"),
    [
        (["Yes", "Yes", " yes", "No", ""], ["No", "Yes"]),
        (["10", "2", "2", "2.0", "NA"], ["2", "10"]),
        (["None", "Mild", "007"], ["007", "Mild", "None"]),
        (["cat", "dog", "NA", "?"], ["cat", "dog"]),
        (["EU", "NA", "n/a"], ["EU", "NA"]),
        (["+", "-"], ["+", "-"]),
        (list("abcdeABCDE"), list("ABCDEabcde")),
    ],
)
def test_classes_keep_their_original_spelling(spellings, classes):
    table = [{"x": i * 0.37, "y": spellings[i % len(spellings)]} for i in range(200)]
    assert read_source(table, "y").label.classes == classes


def test_unreadable_cells_fail_training_and_are_listed(rows):
    rows[4]["photo"], rows[9]["weight_kg"] = "nowhere.jpg", "heavy"
    with pytest.raises(MmedgeError, match=r"(?s)row 5: .*nowhere.jpg.*row 10: .*'heavy' is not a"):
        read_source(rows, "route")


def test_list_and_url_columns_are_inputs_only_if_they_are_signals():
    rng = np.random.default_rng(0)
    rows = [
        {
            "vector": rng.random(3).tolist(),
            "one_hot": np.eye(3)[i % 3].tolist(),
            "typed_one_hot": str(np.eye(3, dtype=int)[i % 3].tolist()),
            "genre_ids": rng.integers(99, size=2).tolist(),
            "trailer": f"https://example.org/{i}.mp4",
            "y": i % 3,
        }
        for i in range(60)
    ]
    columns = read_dataset(TableReader(rows), ColumnRoles("y"), seed=0).columns
    assert [(column.name, column.kind) for column in columns] == [("vector", "signal")]
    assert infer_column_kind("photo", ["[2020] a.jpg"], None).kind == "image"
