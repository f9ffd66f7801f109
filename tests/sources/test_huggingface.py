import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from skimage import data

from boxwright.pipeline.detection import open_pipeline
from boxwright_client import BoxwrightError, Client, Detections
from boxwright_client.contract import Parameters
from boxwright_tools import evaluation
from boxwright_tools.building import BuildOptions, build_model, sources
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.building.sources import huggingface
from boxwright_tools.cli import make_app
from boxwright_tools.demo import walkthrough
from boxwright_tools.server.supervisor import running_server

LABELS = ["cup", "猫", 'a "quoted", odd name']


def small_backbone(*stages):
    return transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, layer_type="basic", out_indices=list(stages)
    )


def small_detr(model_class=transformers.DetrForObjectDetection):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_queries": 5, "init_std": 0.3}
    depth = {"encoder_layers": 1, "decoder_layers": 1}
    config = model_class.config_class(
        backbone_config=small_backbone(4), id2label=dict(enumerate(LABELS)), **sizes, **depth
    )
    return model_class(config).eval()


def save(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 96, "longest_edge": 160})
    return save(tmp_path_factory.mktemp("detr"), small_detr(), processor)


def their_detections(model, processor, picture, **options):
    with torch.inference_mode():
        outputs = model(**processor(images=picture, return_tensors="pt", **options))
    (found,) = processor.post_process_object_detection(outputs, 0.001, [picture.shape[:2]])
    order = found["scores"].argsort(descending=True)
    return [found[key][order].numpy() for key in ("boxes", "scores", "labels")]


def load(name):
    return (
        transformers.AutoModelForObjectDetection.from_pretrained(name),
        transformers.AutoImageProcessor.from_pretrained(name),
    )


def check_against_transformers(name, folder, picture, pairs=5, **options):
    prepared = sources.prepare(name, SourceOptions())
    prepared.save(folder)
    assert list(prepared.manifest.detector.labels) == LABELS
    assert prepared.manifest.steps[0].batched
    with open_pipeline(folder) as pipeline:
        (found,) = pipeline.detect([picture], Parameters(score_threshold=0))
    boxes, scores, classes = their_detections(*load(name), picture, **options)
    assert len(found.scores) == pairs
    # RT-DETR lists only as many pairs of box and class as it has queries.
    count = len(scores)
    assert count >= 5
    np.testing.assert_allclose(found.scores[:count], scores, atol=0.005)
    np.testing.assert_allclose(found.boxes[:count], np.clip(boxes, 0, picture.shape[1::-1] * 2), atol=0.5)
    np.testing.assert_array_equal(found.class_ids[:count], classes)
    return prepared.manifest.detector.recipe


@pytest.mark.slow
def test_padded_picture_gives_transformers_own_detections(detr, tmp_path):
    square = data.astronaut()[100:196, 180:276]
    check_against_transformers(detr, tmp_path, square, pad_size={"height": 96, "width": 128})


@pytest.mark.slow
def test_stretching_model_with_a_sigmoid_head_gives_transformers_own_detections(tmp_path):
    model = small_detr(transformers.ConditionalDetrForObjectDetection)
    processor = transformers.ConditionalDetrImageProcessor(
        size={"height": 96, "width": 96}, do_normalize=False
    )
    check_against_transformers(save(tmp_path / "hub", model, processor), tmp_path, data.coffee(), pairs=15)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("architecture", ["RTDetrForObjectDetection", "DFineForObjectDetection"])
def test_rtdetr_and_dfine_give_transformers_own_detections(architecture, tmp_path):
    torch.manual_seed(0)
    model_class = getattr(transformers, architecture)
    config = model_class.config_class(
        backbone_config=small_backbone(2, 3, 4),
        id2label=dict(enumerate(LABELS)),
        encoder_in_channels=[8] * 3,
        decoder_layers=2,
        num_queries=5,
    )
    model = model_class(config)
    # Batch norm needs statistics, or an untrained network gives every query the same score.
    for _ in range(30):
        model.train().model(torch.rand(2, 3, 96, 96))
    processor = transformers.RTDetrImageProcessor(size={"height": 96, "width": 96})
    name = save(tmp_path / "hub", model.eval(), processor)
    check_against_transformers(name, tmp_path, data.astronaut()[100:196, 180:276], pairs=15)


@pytest.fixture(scope="module")
def rfdetr(tmp_path_factory):
    """As with the base model, its backbone's recorded size holds no whole number of windows."""
    torch.manual_seed(0)
    backbone = transformers.RfDetrDinov2Config(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        out_indices=[2],
        image_size=88,
        patch_size=8,
        num_windows=2,
        initializer_range=0.3,
    )
    sizes = {"d_model": 32, "decoder_ffn_dim": 16, "decoder_layers": 1, "num_queries": 5, "group_detr": 1}
    config = transformers.RfDetrConfig(
        backbone_config=backbone, id2label=dict(enumerate(LABELS)), init_std=0.3, **sizes
    )
    model = transformers.RfDetrForObjectDetection(config).eval()
    return save(tmp_path_factory.mktemp("rfdetr"), model, transformers.RfDetrImageProcessor())


@pytest.mark.slow
def test_rfdetr_finds_its_own_size_and_gives_transformers_own_detections(rfdetr, tmp_path):
    picture = data.astronaut()[100:196, 180:276]

    recipe = check_against_transformers(rfdetr, tmp_path, picture, 15, size={"height": 96, "width": 96})

    assert (recipe.height, recipe.width, recipe.resize, recipe.interpolation) == (
        96,
        96,
        "stretch",
        "bilinear",
    )


def test_rfdetr_is_refused_a_size_that_splits_its_windows(rfdetr):
    with pytest.raises(BoxwrightError, match="cannot take 100x96: give --size in multiples of 16"):
        huggingface.export_model(rfdetr, (100, 96))


def test_export_is_made_once(detr):
    first = huggingface.export_model(detr)
    written = first.stat().st_mtime_ns
    assert huggingface.export_model(detr).stat().st_mtime_ns == written


def test_checkpoint_without_a_detection_head_is_refused(tmp_path):
    name = save(tmp_path, small_detr(transformers.DetrModel), transformers.DetrImageProcessor())
    with pytest.raises(BoxwrightError, match="not a trained detector"):
        huggingface.export_model(name)


@pytest.mark.parametrize(
    ("file", "content"),
    [("config.json", json.dumps({"model_type": "bert"})), ("config.json", "{"), ("model.safetensors", "cut")],
)
def test_folder_that_is_no_detector_gets_one_line(tmp_path, file, content):
    name = save(tmp_path, small_detr(), transformers.DetrImageProcessor())
    (tmp_path / file).write_text(content)
    with pytest.raises(BoxwrightError, match=r"\Acannot load .* as a Hugging Face detector: [^\n]+\Z"):
        huggingface.export_model(name)


@pytest.mark.parametrize(
    ("source", "expected"),
    [("facebook/detr-resnet-50", True), ("models/yolo.ONNX", False), ("./a/b", False), ("detr", False)],
)
def test_mistyped_paths_are_not_sent_to_the_hub(source, expected):
    assert huggingface.is_model_name(source) == expected


def run_demo(*arguments):
    return make_app()(["demo", "--device=cpu", *map(str, arguments)], standalone_mode=False)


def test_demo_draws_each_good_picture_and_reports_a_bad_one(detr, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(walkthrough, "MODEL", detr)
    Image.fromarray(data.chelsea()).save(tmp_path / "my cat.JPG")
    (tmp_path / "notes.jpg").write_text("not a picture")
    assert run_demo(tmp_path / "notes.jpg", tmp_path / "my cat.JPG", "-o", tmp_path / "out") == 1
    assert "notes.jpg" in capfd.readouterr().err
    assert Image.open(tmp_path / "out" / "my cat.JPG").size == (451, 300)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_demo_finds_the_cup(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert not run_demo()
    assert "1 cup" in capfd.readouterr().out
    assert Image.open("demo-output/coffee.png").size == (600, 400)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_served_detr_is_within_two_points_of_transformers(data_dir, tmp_path):
    annotations = evaluation.read_annotations(data_dir / "coco" / "instances.json")
    labels = build_model(
        walkthrough.MODEL, "detr", tmp_path, BuildOptions(device="cpu")
    ).manifest.detector.labels
    model, processor = load(walkthrough.MODEL)
    ours, theirs = {}, {}
    with running_server(tmp_path, drain=False) as server, Client(server.grpc_url) as client:
        for image in annotations.images:
            path = data_dir / "coco" / "val" / image.file_name
            ours[image.id] = client.detect("detr", path, score_threshold=evaluation.SCORE_THRESHOLD)
            picture = np.array(Image.open(path).convert("RGB"))
            boxes, scores, classes = their_detections(model, processor, picture)
            names = tuple(labels[number] for number in classes)
            theirs[image.id] = Detections(boxes, scores, classes.astype(np.int32), names, picture.shape[:2])
    served, reference = (evaluation.score(annotations, found, labels).box.ap for found in (ours, theirs))
    print(f"served {served:.4f}, transformers {reference:.4f}")
    assert reference > 0.3
    assert abs(served - reference) <= 0.02
