import pandas
import pytest

import mmedge
from mmedge.runtime.tasks.zero_shot import read_class_texts

EXPECTED = {"wren": ["a small brown bird"], "crow": ["a large black bird"], "jay": ["blue"]}


@pytest.mark.parametrize(
    "header", [",description", ";text", "\ttext", "species,", ",,text", "My birds,\nclass,text"]
)
def test_a_header_with_unnamed_columns_loses_no_class(tmp_path, header):
    separator = "".join(char for char in header.splitlines()[-1] if not char.isalpha())
    lines = [header, *(f"{name}{separator}{text}" for name, (text,) in EXPECTED.items())]
    (path := tmp_path / "classes.csv").write_text("\n".join(lines))
    assert read_class_texts(path) == EXPECTED


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_the_index_of_a_frame_names_the_classes(tmp_path, suffix):
    frame = pandas.DataFrame(EXPECTED, index=["description"]).T
    writers = {"csv": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.to_parquet}
    writers[suffix](path := tmp_path / f"classes.{suffix}")
    assert read_class_texts(path) == EXPECTED


@pytest.mark.parametrize("content", ["a,a photo of a wren\nb,x\nc,y", "a,x\nb,y\na,z"])
def test_a_table_without_a_header_is_refused(tmp_path, content):
    (path := tmp_path / "classes.csv").write_text(content)
    with pytest.raises(mmedge.MmedgeError, match="Expected a header"):
        read_class_texts(path)
