from stat import S_IMODE

from mmedge.runtime.system.atomic_files import atomic_write


def get_mode(path):
    return S_IMODE(path.stat().st_mode)


def test_a_replaced_file_keeps_its_mode_and_is_private_while_it_is_written(tmp_path):
    (path := tmp_path / "o.csv").touch(0o600)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("new")
        assert get_mode(temporary_path.parent) == 0o700
    assert (get_mode(path), path.read_text()) == (0o600, "new")


def test_a_replaced_directory_keeps_its_modes(tmp_path):
    (path := tmp_path / "model").mkdir(0o750)
    (path / "public").touch(0o644)
    (path / "private").touch(0o600)
    with atomic_write(path) as temporary_path:
        temporary_path.mkdir()
        for name in ("public", "private", "added"):
            (temporary_path / name).touch()
    modes = {file.name: get_mode(file) for file in (path, *path.iterdir())}
    assert modes == {"model": 0o750, "public": 0o644, "private": 0o600, "added": 0o600}
