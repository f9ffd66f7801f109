import pytest

from boxwright_client.errors import BoxwrightError
from boxwright_tools.datasets.image_files import list_images


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        return (tmp_path / "in").relative_to(tmp_path)

    return make


def test_every_file_is_listed_or_counted_with_its_reason(folder, capsys):
    names = ["a.jpg", "b.HEIC", "c.avif", "1.txt", "2.txt", "3.txt", "z.gif", "clip.MOV", ".thumbs/a.jpg"]

    images = list_images(folder(*(f"in/{name}" for name in names)))

    assert [path.name for path in images] == names[:3]
    assert capsys.readouterr().err.splitlines() == [
        "in: left out 1 (.thumbs): hidden",
        "in: left out 4 (1.txt, z.gif, ...): not JPEG, PNG, WebP, AVIF, HEIC, BMP or TIFF",
        "in: left out 1 (clip.MOV): a folder's videos are read only by name, or with a glob",
    ]


def test_linked_folders_are_read_once_and_never_in_a_circle(folder, tmp_path, capsys):
    root = folder("in/own/a.jpg", "elsewhere/b.jpg")
    links = {"in/linked": "elsewhere", "in/twice": "elsewhere", "in/alias": "in/own", "elsewhere/up": "."}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)

    assert list(map(str, list_images(root))) == ["in/linked/b.jpg", "in/own/a.jpg"]
    assert "left out 3 (alias, ...): a link into, or above, a folder" in capsys.readouterr().err


def test_a_folder_with_no_pictures_still_says_what_it_holds(folder, capsys):
    with pytest.raises(BoxwrightError, match="holds no JPEG"):
        list_images(folder("in/clip.mp4"))
    assert "clip.mp4" in capsys.readouterr().err
