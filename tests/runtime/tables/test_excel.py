import re
import zipfile
from datetime import date, datetime

import numpy as np
import openpyxl
import pandas
import pytest

import mmedge
from mmedge import MmedgeError
from tests.runtime.tables.test_tables import EXPECTED, KINDS, read_parsed_batch
from tests.support.predictions import compute_match_rate

ROWS = [["NA", 1234.5, "00123", date(2024, 3, 25)], ["a\nb", 2.25, "x", datetime(2024, 2, 1)]]


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return workbook


def patch_sheet_xml(path, pattern, replacement):
    """Edit the last sheet's XML, to imitate the output of another spreadsheet program."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = max(name for name in members if "worksheets/" in name)
    members[name], count = re.subn(pattern, replacement, members[name])
    assert count
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("expected_columns", [tuple(KINDS), ()])
def test_sheet_with_title_margin_and_zero_padded_code(expected_columns, tmp_path):
    rows = [["Prices"], [], *([None, *row] for row in (list(KINDS), ROWS[0], [], ROWS[1]))]
    workbook = write_workbook(tmp_path / "t.XLSX", data=rows)
    workbook["data"]["D4"], workbook["data"]["D4"].number_format = 123, "00000"
    workbook["data"]["H4"] = "checked"
    workbook.save(tmp_path / "t.XLSX")
    path = patch_sheet_xml(tmp_path / "t.XLSX", rb'dimension ref="[^"]*"', b'dimension ref="A1"')
    batch = read_parsed_batch(path, expected_columns)
    assert (batch.columns, batch.errors) == (EXPECTED, {})


def test_formula_reads_as_its_cached_result_or_a_row_error(tmp_path):
    rows = [list(KINDS), ["=) fine", "=1+1"], ["a", "=2*3"], ["b", "#DIV/0!"]]
    write_workbook(tmp_path / "t.xlsx", data=rows)
    batch = read_parsed_batch(
        patch_sheet_xml(tmp_path / "t.xlsx", rb"(2\*3</f>)<v ?(/>|></v>)", rb"\1<v>6</v>")
    )
    assert (batch.columns["note"][0], batch.columns["unit price"][1]) == ("=) fine", 6)
    assert "'=1+1' is not a number" in batch.errors[0] and list(batch.errors) == [0]


@pytest.mark.parametrize("cached_value", [b"<v/>", b"<v>0</v>"])
def test_formula_without_cached_result_is_an_error(cached_value, tmp_path):
    write_workbook(tmp_path / "t.xlsx", data=[list(KINDS), ['=C2&"x"', 1, "a"]])
    with pytest.raises(MmedgeError, match="formula in A2 has no saved result"):
        read_parsed_batch(patch_sheet_xml(tmp_path / "t.xlsx", rb"<v ?(/>|></v>)", cached_value))


def test_merged_cell_is_repeated_in_each_row(tmp_path):
    rows = [["note"], list(KINDS), ["a", 1, "x"], ["b", 2], ["c", 3]]
    workbook = write_workbook(tmp_path / "t.xlsx", data=rows)
    for cells in ("A1:D1", "C3:C4"):
        workbook["data"].merge_cells(cells)
    workbook.save(tmp_path / "t.xlsx")
    assert read_parsed_batch(tmp_path / "t.xlsx", ["note"]).columns["zip"] == ["x", "x", ""]


def test_sheet_is_selected_by_its_columns_and_two_matches_are_an_error(tmp_path):
    path, table = tmp_path / "t.xlsx", [list(KINDS), *ROWS]
    write_workbook(path, about=[["note"], ["Read me"]], data=table)
    assert read_parsed_batch(path).columns == EXPECTED
    write_workbook(path, old=table[:2], new=table)
    with pytest.raises(MmedgeError, match=r"\['old', 'new'\]. Pass --sheet"):
        read_parsed_batch(path)
    assert read_parsed_batch(path, sheet="NEW").columns == EXPECTED
    with pytest.raises(MmedgeError, match="no sheet 'newer'"):
        read_parsed_batch(path, sheet="newer")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(MmedgeError, match="not a readable"):
        read_parsed_batch(path)


def test_every_file_dialect_trains_the_same_model(tmp_path):
    rng = np.random.default_rng(0)
    clean = pandas.DataFrame(
        {
            "price": np.where(rng.random(80) < 0.1, np.nan, rng.uniform(0, 3000, 80).round(2)),
            "shop": rng.choice(["north", "south"], 80),
            "day": pandas.Timestamp("2024-01-01") + pandas.to_timedelta(rng.choice(300, 80), "D"),
            "sold": rng.choice(["yes", "no"], 80),
        }
    )
    clean.to_csv(tmp_path / "clean.csv", index=False)
    messy = clean.rename(columns=lambda name: f" {name.upper()} ")
    messy.loc[::3, " SHOP "] = messy[" SHOP "][::3].str.upper() + " "
    messy.to_excel(tmp_path / "book.xlsx", index=False, startrow=2, startcol=1, na_rep="#N/A")
    options = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "lineterminator": "\r\n"}
    text = messy.to_csv(index=False, na_rep="NULL", **options)
    (tmp_path / "europe.csv").write_bytes(f"\ufeffSales;;;\r\n\r\n{text};;;\r\n".encode())
    tables, expected = [tmp_path / name for name in ("clean.csv", "book.xlsx", "europe.csv")], None
    for table in tables:
        checkpoint = mmedge.train_model(table, table.with_suffix(".ckpt"), label="sold", epochs=2)
        predictions = [mmedge.load(checkpoint).predict(path) for path in tables]
        expected = expected or predictions[0]
        assert [compute_match_rate(actual, expected, 1e-6) for actual in predictions] == [1, 1, 1]
