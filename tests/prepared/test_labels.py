import json

import pytest

from boxwright_client.errors import BoxwrightError
from boxwright_tools.datasets.label_files import choose_labels, embedded_labels, read_labels

NAMES = ("traffic light", "no", "007", "猫", "señal, azul")
CATEGORIES = [{"id": number + 1, "name": name} for number, name in reversed(list(enumerate(NAMES)))]
FILES = {
    "labels.txt": "\n\n".join(f" {name} " for name in NAMES),
    "coco.names": "\n".join(NAMES).replace(" ", "\N{NO-BREAK SPACE}") + "\n\n",
    "list.JSON": json.dumps(NAMES, ensure_ascii=False),
    "numbered.json": json.dumps(dict(reversed(list(enumerate(NAMES)))), indent=1),
    "config.json": json.dumps({"id2label": dict(enumerate(NAMES))}),
    "instances.json": json.dumps({"images": [], "categories": CATEGORIES}),
    "data.yaml": "nc: 5\nnames:\n" + "".join(f"  {number}: {name}\n" for number, name in enumerate(NAMES)),
    "list.yml": "".join(f"- {name}\n" for name in NAMES),
}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_labels(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline=newline)

    assert read_labels(tmp_path / name) == NAMES


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.txt", b"\n", "no list of names"),
        ("wide.txt", "cat\ndog".encode("utf-16"), "save it as UTF-8"),
        ("short.json", b'["cat", "do', "line 1"),
        ("gap.yaml", b"names: {0: cat, 2: dog}", "no class 1"),
        ("nested.json", b'[["cat"]]', "not a class name"),
        ("twice.json", b'{"categories": [{"id": 1, "name": "a"}, {"id": 1, "name": "b"}]}', "the same id"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)

    with pytest.raises(BoxwrightError, match=f"{name}.*{cause}"):
        read_labels(tmp_path / name)


def test_a_model_that_predicts_category_ids_gets_a_label_for_each_id(tmp_path):
    (tmp_path / "instances.json").write_text(FILES["instances.json"])

    assert choose_labels(str(tmp_path / "instances.json"), None, 6) == ("N/A", *NAMES)


@pytest.mark.parametrize(
    ("count", "labels"), [(2, ("cat", "dog")), (None, ("cat", "dog")), (3, ("pets", "cat", "dog"))]
)
@pytest.mark.parametrize(("parent", "number"), [("pets", int), ("its old name", float)])
def test_roboflows_heading_is_a_label_only_if_the_model_has_room(count, labels, parent, number, tmp_path):
    names = [("pets", "none"), ("cat", parent), ("dog", parent)]
    categories = [
        {"id": number(at), "name": name, "supercategory": above} for at, (name, above) in enumerate(names)
    ]
    (tmp_path / "coco.json").write_text(json.dumps({"categories": categories}))

    assert choose_labels(str(tmp_path / "coco.json"), None, count) == labels


def test_a_real_class_0_is_never_dropped_to_fit(tmp_path):
    categories = [{"id": at, "name": name, "supercategory": "pets"} for at, name in enumerate(["cat", "dog"])]
    (tmp_path / "coco.json").write_text(json.dumps({"categories": categories}))

    with pytest.raises(BoxwrightError, match="has 2 labels, but the model has 1"):
        choose_labels(str(tmp_path / "coco.json"), None, 1)


@pytest.mark.parametrize(("count", "stop_sign"), [(80, 11), (81, 12), (91, 13)])
def test_coco_follows_the_models_numbering(count, stop_sign):
    labels = choose_labels("coco", None, count)

    assert (len(labels), labels[stop_sign], labels[-1]) == (count, "stop sign", "toothbrush")


def test_the_flag_wins_over_the_models_own_labels():
    assert choose_labels("coco", ["x"] * 80, 80)[0] == "person"


def test_labels_are_never_invented():
    with pytest.raises(BoxwrightError, match="--labels"):
        choose_labels(None, None, 3)


@pytest.mark.parametrize("text", [repr(dict(enumerate(NAMES))), repr(list(NAMES)), json.dumps(NAMES)])
def test_metadata_is_read_as_each_exporter_writes_it(text):
    assert embedded_labels({"names": text}) == NAMES


def test_metadata_is_not_run_as_code():
    assert embedded_labels({"names": "[str(1 + 1)]"}) is None
