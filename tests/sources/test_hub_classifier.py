import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from skimage import data

from boxwright.pipeline.detection import open_pipeline
from boxwright_client import BoxwrightError
from boxwright_client.contract import Parameters
from boxwright_tools.building import sources
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.building.sources.measured_recipe import measure_recipe

LABELS = ["cup", "猫", "crane, the bird"]
SQUARE = {"height": 32, "width": 32}


def saved_resnet(folder, processor, model_class=transformers.ResNetForImageClassification, **settings):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], id2label=dict(enumerate(LABELS)), **settings
    )
    model = model_class(config).eval()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model


def served_scores(folder, picture, **options):
    prepared = sources.prepare(str(folder), SourceOptions(**options))
    (folder / "version").mkdir()
    prepared.save(folder / "version")
    with open_pipeline(folder / "version") as pipeline:
        (found,) = pipeline.detect([picture], Parameters(0))
    assert prepared.manifest.detector.labels == tuple(LABELS)
    assert prepared.manifest.steps[0].batched
    return found.scores[np.argsort(found.class_ids)], prepared.manifest.detector.recipe


def measured(processor):
    return measure_recipe(
        lambda rgb: processor(images=Image.fromarray(rgb), return_tensors="pt")["pixel_values"][0].numpy()
    )


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        (
            lambda: transformers.ConvNextImageProcessor(
                size={"shortest_edge": 56}, crop_pct=0.875, resample=3
            ),
            {
                "resize": "cover",
                "short_side": 64,
                "interpolation": "antialiased_bicubic",
                "placement": "centre",
            },
        ),
        (
            lambda: transformers.ViTImageProcessor(size={"height": 32, "width": 48}),
            {"resize": "stretch", "width": 48, "interpolation": "antialiased", "mean": (127.5,) * 3},
        ),
        (
            lambda: transformers.MobileViTImageProcessor(size={"shortest_edge": 36}, crop_size=SQUARE),
            {"resize": "cover", "short_side": 36, "channel_order": "bgr", "std": (255.0,) * 3},
        ),
    ],
)
def test_each_processors_own_recipe_is_found(processor, expected):
    recipe, _, difference = measured(processor())

    assert {name: getattr(recipe, name) for name in expected} == expected
    assert difference < 0.1


def test_a_picture_that_is_stretched_and_then_cropped_gives_transformers_own_scores(tmp_path):
    processor = transformers.DeiTImageProcessor(size={"height": 40, "width": 40}, crop_size=SQUARE)
    model = saved_resnet(tmp_path, processor, problem_type="multi_label_classification")

    scores, recipe = served_scores(tmp_path, data.coffee())

    with torch.inference_mode():
        logits = model(**processor(images=data.coffee(), return_tensors="pt")).logits
    np.testing.assert_allclose(scores, logits.sigmoid()[0], atol=2e-4)
    assert (recipe.resize, recipe.height) == ("stretch", 40)


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, (96, 96)])
def test_a_timm_folder_gives_timms_own_scores(size, tmp_path):
    torch.manual_seed(0)
    overlay = {"input_size": (3, 64, 64), "crop_pct": 0.8}
    model = timm.create_model("resnet10t", num_classes=3, pretrained_cfg_overlay=overlay).eval()
    timm.models._hub.save_for_hf(model, tmp_path, {"label_names": LABELS}, safe_serialization=True)

    scores, recipe = served_scores(tmp_path, data.chelsea(), size=size)

    config = timm.data.resolve_data_config({"input_size": size and (3, *size)}, model=model)
    with torch.inference_mode():
        logits = model(timm.data.create_transform(**config)(Image.fromarray(data.chelsea()))[None])
    np.testing.assert_allclose(scores, logits.softmax(1)[0], atol=1e-4)
    assert (recipe.short_side, recipe.placement) == (120 if size else 80, "centre_half_even")


@pytest.mark.parametrize(
    ("processor", "settings", "message"),
    [
        ({"do_resize": False}, {}, "does not give one colour picture of a fixed size"),
        ({"size": SQUARE, "resample": 0}, {}, "grey levels from .* --family classifier"),
        ({"size": SQUARE}, {"problem_type": "regression"}, "gives no class scores"),
        ({"size": SQUARE}, {"model_class": transformers.ResNetModel}, "not a trained classifier"),
    ],
)
def test_what_cannot_be_served_faithfully_is_refused(processor, settings, message, tmp_path):
    saved_resnet(tmp_path, transformers.ViTImageProcessor(**processor), **settings)

    with pytest.raises(BoxwrightError, match=message):
        sources.prepare(str(tmp_path), SourceOptions(family="classifier"))
