import pytest

from boxwright.atomic_files import replacing


def test_a_reader_sees_the_old_content_until_the_new_is_whole(tmp_path):
    (path := tmp_path / ("a" * 255)).write_text("old")
    with replacing(path) as draft:
        draft.write_text("new")
        assert path.read_text() == "old"
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new"]


def test_an_interrupted_write_leaves_only_the_old_file(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
