from unicodedata import normalize

import pytest

from mmedge.runtime.media.path_resolution import resolve_media_path


@pytest.mark.parametrize(("directory_form", "file_form"), [("NFC", "NFC"), ("NFD", "NFC")])
@pytest.mark.parametrize("cell_form", ["NFC", "NFD"])
def test_path_is_found_in_any_unicode_normal_form(directory_form, file_form, cell_form, tmp_path):
    path = tmp_path / normalize(directory_form, "été") / normalize(file_form, "사진.png")
    path.parent.mkdir()
    path.touch()
    for cell in ("été/사진.png", "ÉTÉ\\사진.PNG", f"{tmp_path}/été/사진.png"):
        assert resolve_media_path(normalize(cell_form, cell), tmp_path).samefile(path)
    assert not resolve_media_path("ete/사진.png", tmp_path).exists()
