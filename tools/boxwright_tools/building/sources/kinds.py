"""Tells which kind of source this is, and hands it to the code that prepares that kind."""

import shlex
import zipfile
from pathlib import Path
from typing import Literal

import onnx

from boxwright.manifest import Detector
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building import families, maskrcnn, tensors
from boxwright_tools.building.families.task import CLASSIFIER_FAMILY, EMBEDDING_FAMILY, TEXT_FAMILY
from boxwright_tools.building.graphs.onnx_file import load_onnx, report_widening
from boxwright_tools.building.source_options import SourceOptions, provenance_of
from boxwright_tools.building.sources import hub_classifier, hub_prompted, hub_tasks, huggingface, paddle
from boxwright_tools.console import MultilineError, log
from boxwright_tools.repository.prepared_model import Prepared

Kind = Literal["onnx", "engine", "checkpoint", "paddle", "huggingface"]
_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt")
# How much of a checkpoint's pickle to search. The model's class is named near its start.
_BYTES_READ = 1 << 20


def prepare(source: str, options: SourceOptions) -> Prepared:
    """A detector's graphs come back in FP32, unless the export was already quantised."""
    prepared = _prepare_by_kind(source, options)
    model = prepared.manifest.model
    if (options.keypoints or options.oriented) and not (isinstance(model, Detector) and model.fields):
        raise BoxwrightError(
            "--keypoints and --oriented are for a YOLO head in an ONNX file, without --tensors"
        )
    is_for_text = options.alphabet is not None or options.blank is not None or options.ctc is not None
    if is_for_text and not (isinstance(model, Detector) and model.task == TEXT_FAMILY):
        raise BoxwrightError("--alphabet, --blank, --ctc and --slots are for --family text")
    return maskrcnn.with_mask_rule(prepared, options.mask_rule) if options.mask_rule else prepared


def _prepare_by_kind(source: str, options: SourceOptions) -> Prepared:
    kind = kind_of(source)
    if reads_text(source) and not options.tensors:
        return hub_prompted.prepare_prompted(source, options)
    if options.prompt_template is not None or options.max_prompts:
        raise BoxwrightError("--prompt-template and --max-prompts are for OWL-ViT and OWLv2, which read text")
    if options.tensors or kind in ("checkpoint", "engine"):
        _refuse_label_flags(options)
    if (options.anchor_sizes or options.anchor_ratios) and kind != "checkpoint":
        raise BoxwrightError("--anchor-sizes and --anchor-ratios are for a checkpoint; an export has its own")
    if (options.engine_iou, options.engine_score) != (None, None) and (kind != "engine" or options.tensors):
        raise BoxwrightError("--engine-iou and --engine-score are for a ready engine that is a detector")
    if kind == "checkpoint":
        return _prepare_checkpoint(Path(source), options)
    if kind == "engine" and not options.tensors:
        return tensors.prepare_engine_detector(Path(source), options)
    path = model_file(source, options)
    if options.tensors:
        return tensors.prepare_tensors(path, options)
    return _prepare_onnx(path, options, companion_folder(source))


def kind_of(source: str) -> Kind:
    path = Path(source)
    if path.is_file():
        if tensors.is_engine(path):
            return "engine"
        return "checkpoint" if path.suffix.lower() in _CHECKPOINT_SUFFIXES else "onnx"
    if paddle.is_inference_folder(path):
        return "paddle"
    if (path / "config.json").is_file() or (not path.exists() and huggingface.is_model_name(source)):
        return "huggingface"
    if path.is_dir():
        raise BoxwrightError(f"{source} is a folder, but holds no Paddle or Hugging Face model; name a file")
    raise BoxwrightError(f"there is no file {source}")


def reads_text(source: str) -> bool:
    return kind_of(source) == "huggingface" and hub_tasks.reads_text(hub_tasks.read_config(source))


def model_file(source: str, options: SourceOptions) -> Path:
    """The source itself, or the ONNX file that it converts to."""
    kind = kind_of(source)
    if kind == "paddle":
        return paddle.convert_folder(Path(source))
    if kind != "huggingface":
        return Path(source)
    config, as_classifier = hub_tasks.read_config(source), options.family == CLASSIFIER_FAMILY
    if options.family == EMBEDDING_FAMILY or (not options.family and hub_tasks.is_backbone(config)):
        return hub_classifier.export_embedding(source, options.size)
    hub_tasks.refuse_other_task(source, config, as_classifier)
    if as_classifier or hub_tasks.is_classifier(config):
        return hub_classifier.export_classifier(source, options.size)
    return huggingface.export_model(source, options.size)


def companion_folder(source: str) -> Path:
    path = Path(source)
    return path.parent if path.is_file() else path


def is_maskrcnn(model: onnx.ModelProto, options: SourceOptions) -> bool:
    return options.family == maskrcnn.FAMILY or (options.family is None and maskrcnn.recognises(model))


def _refuse_label_flags(options: SourceOptions) -> None:
    if options.multi_label is not None:
        flag = "--multi-label" if options.multi_label else "--one-label"
        raise BoxwrightError(f"{flag} cannot change a Mask R-CNN, a ready engine or a --tensors model")


def _prepare_checkpoint(path: Path, options: SourceOptions) -> Prepared:
    _refuse_yolo_checkpoint(path)
    if options.tensors or options.family not in (None, maskrcnn.FAMILY):
        raise BoxwrightError(f"only torchvision's Mask R-CNN builds from a checkpoint; export {path} to ONNX")
    return maskrcnn.prepare_checkpoint(path, options)


def _prepare_onnx(path: Path, options: SourceOptions, folder: Path) -> Prepared:
    model = load_onnx(path)
    if is_maskrcnn(model, options):
        _refuse_label_flags(options)
        return maskrcnn.prepare_onnx(model, options, provenance_of(path, maskrcnn.FAMILY))
    found = families.identify(model, options, folder)
    log.print(f"Recognised {found.family.name} from {found.evidence}.")
    if found.export.cut:
        log.print(f"Cut off the graph's {found.export.cut.operator}: each request sets its own thresholds.")
    report_widening(model)
    for note in found.notes:
        log.print(note)
    prepared = families.wrap(found, options.labels, provenance_of(path, found.family.name))
    return families.with_further_shapes(prepared, found)


def _refuse_yolo_checkpoint(path: Path) -> None:
    pickled = _pickle_of(path)
    weights, graph = (shlex.quote(str(file)) for file in (path, path.with_suffix(".onnx")))
    if b"ultralytics.nn." in pickled:
        raise MultilineError(
            f"{path} is an Ultralytics checkpoint. Export it (pip install ultralytics), and build that:",
            f"yolo export model={weights} format=onnx dynamic=True",
            f"boxwright build {graph}",
        )
    if b"models.yolo" in pickled:
        raise MultilineError(
            f"{path} is a checkpoint of YOLOv5, v7 or v9. Export it in a clone of the repository that "
            "trained it (for YOLOv7, with --grid in place of --include onnx), and build that:",
            f"python export.py --weights {shlex.quote(str(path.absolute()))} --include onnx",
            f"boxwright build {graph}",
        )


def _pickle_of(path: Path) -> bytes:
    """The start of a checkpoint's pickle. Empty if the file is not a zip archive as torch writes them."""
    try:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if name.endswith("/data.pkl"):
                    with archive.open(name) as file:
                        return file.read(_BYTES_READ)
    except zipfile.BadZipFile:
        pass
    return b""
