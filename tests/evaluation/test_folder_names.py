import pytest

from boxwright_client.errors import BoxwrightError
from boxwright_tools.evaluation.label_matching import match_folders

KNOWN = {
    0: "tench, Tinca tinca",
    1: "goldfish",
    134: "crane",
    217: "English springer, English springer spaniel",
    264: "Cardigan",
    281: "tabby",
    474: "cardigan",
    500: "cliff_dwelling",
    517: "crane",
    600: "café",
    954: "banana",
    999: "toilet tissue",
}
IMAGENET = [KNOWN.get(class_id, f"thing {class_id}") for class_id in range(1000)]


def test_names_synonyms_and_some_of_imagenets_synsets_match():
    expected = {"tench": 0, "tinca_tinca": 0, "Cliff Dwelling": 500, "Cardigan": 264, "cardigan": 474}
    expected |= {"cafe\u0301": 600, "n02102040": 217, "n03126707": 517, "n15075141-toilet_tissue": 999}
    assert match_folders(expected, IMAGENET) == expected
    assert match_folders(["n01440764"], ["background", *IMAGENET]) == {"n01440764": 1}
    assert match_folders(["n01440764"], ["n02102040 springer", "n01440764 tench"]) == {"n01440764": 1}


@pytest.mark.parametrize(
    ("name", "labels", "cause"),
    [
        ("crane", IMAGENET, r"could be class 134 \(crane\) or 517"),
        ("CARDIGAN", IMAGENET, "could be class 264"),
        ("n01440764", sorted(IMAGENET), "in their usual order"),
        ("n01440764", IMAGENET[:10], "in their usual order"),
        ("n00000001", IMAGENET, "no label of the model: n00000001"),
        ("7", IMAGENET, "A number is not taken for a class id"),
    ],
)
def test_a_doubtful_name_is_refused(name, labels, cause):
    with pytest.raises(BoxwrightError, match=cause):
        match_folders([name], labels)
