"""Real engines against ONNX Runtime. Run with -s to see the figures."""

import warnings
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from boxwright.cuda.engines import tensorrt_api
from boxwright.devices import open_workspace
from boxwright.manifest import CANDIDATES, Serving
from boxwright.pictures import admit
from boxwright_client.contract import Parameters
from boxwright_tools import repository
from boxwright_tools.building import precision_table, sources
from boxwright_tools.building.precision import PrecisionOptions, cpu_inference
from boxwright_tools.building.precision.checkset import open_checkset
from boxwright_tools.building.precision.conversion import for_cpu
from boxwright_tools.building.precision.default_check import made_up_pictures
from boxwright_tools.building.precision.prebuilt_engines import build_engines
from boxwright_tools.building.precision.reduction import reduce_precision
from boxwright_tools.building.source_options import SourceOptions
from tests.precision.tiny import cell_detector

SIDE = 256
PICTURES = made_up_pictures(SIDE, SIDE)


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    """DETR's architecture with fewer blocks, and random weights that are large enough to matter."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(depths=[1, 1, 1, 1], out_features=["stage4"])
    older = {"use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None}
    config = transformers.DetrConfig(
        backbone_config=backbone,
        encoder_layers=2,
        decoder_layers=2,
        num_labels=80,
        attn_implementation="eager",
        **(older if transformers.__version__.startswith("4.") else {}),
    )
    model = transformers.DetrForObjectDetection(config).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        elif isinstance(layer, torch.nn.Embedding):
            torch.nn.init.normal_(layer.weight)

    class BoxesOnly(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, pixel_values):
            outputs = self.model(pixel_values=pixel_values)
            return outputs.logits, outputs.pred_boxes

    file = tmp_path_factory.mktemp("detr") / "detr.onnx"
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            BoxesOnly().eval(),
            (torch.zeros(1, 3, SIDE, SIDE),),
            file,
            input_names=["pixel_values"],
            output_names=["logits", "pred_boxes"],
            dynamic_axes={"pixel_values": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )
    prepared = sources.prepare(str(file), SourceOptions(family="detr", labels="coco"))
    return for_gpu(prepared, max_batch=2)


def for_gpu(prepared, max_batch):
    serving = Serving(layout="fused", device="gpu", max_batch=max_batch)
    return replace(prepared, manifest=structs.replace(prepared.manifest, serving=serving))


def on_cpu(prepared):
    return np.concatenate([tensors[CANDIDATES] for tensors in cpu_inference.run_all(prepared, PICTURES)])


def on_gpu(prepared):
    with (
        cpu_inference.saved(prepared) as folder,
        closing(open_workspace(prepared.manifest, folder)) as workspace,
    ):
        placements = workspace.preprocess([admit(picture, workspace.serving.limits) for picture in PICTURES])
        workspace.infer(placements, [Parameters()] * len(PICTURES))
        return workspace.stream.download(workspace.in_shape.tensors[CANDIDATES])


def assert_agree(found, expected):
    boxes, scores = np.abs(found - expected)[..., :4].max(), np.abs(found / expected - 1)[..., 4].max()
    apart = np.abs(expected[0] - expected[1])[..., :4].mean()
    print(f"boxes within {boxes:.3f} px, scores within {scores:.2%}; the pictures differ by {apart:.1f} px")
    assert boxes < min(1, apart / 4)
    assert scores < 0.02
    assert (found[..., 5] == expected[..., 5]).mean() > 0.95


@pytest.mark.slow
def test_an_untrained_detr_in_fp16_agrees_with_fp32_on_the_cpu(detr):
    assert_agree(on_cpu(for_cpu(reduce_precision(detr, PrecisionOptions()))), on_cpu(detr))


@pytest.mark.gpu
def test_an_untrained_detr_in_fp16_agrees_with_fp32_through_tensorrt(detr):
    assert_agree(on_gpu(reduce_precision(detr, PrecisionOptions())), on_cpu(detr))


@pytest.mark.gpu
def test_fp8_runs_or_says_why_not(pictures):
    fp32 = for_gpu(cell_detector(), max_batch=1)
    checkset = open_checkset(pictures, pictures / "instances.json", fp32.manifest.serving.limits)
    rows = full, fp8 = precision_table.compare(
        fp32, ["fp8"], checkset, PrecisionOptions(calibration=pictures)
    )
    print(precision_table.as_table(rows, 1))
    assert full.latency_ms > 0
    assert fp8.agreement > 0.9
    if fp8.latency_ms is None:
        assert tensorrt_api.version() in fp8.notes[0]
        pytest.skip(f"FP8 does not run here: {fp8.notes[0]}")


@pytest.mark.gpu
def test_the_server_finds_what_engine_built(tmp_path, cache):
    prepared = for_gpu(cell_detector(), max_batch=1)
    repository.publish(tmp_path / "repo", "cells", prepared)
    ((graph_file, plan),) = build_engines(tmp_path / "repo", None)
    built = plan.stat().st_mtime_ns
    open_workspace(prepared.manifest, graph_file.graph.parent).close()
    assert [file.stat().st_mtime_ns for file in cache.rglob("engine.plan")] == [built]
