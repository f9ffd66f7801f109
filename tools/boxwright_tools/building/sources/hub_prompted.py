"""Builds OWL-ViT and OWLv2, which find the objects that a request's words describe.

Such a model gives each box a vector, and scores it against the vector of each prompt. The picture's half
becomes the network, with the prompts' vectors as a further input. The text's half is stored beside it.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx

from boxwright.cpu.text_encoder import TextEncoder
from boxwright.manifest import (
    CANDIDATES,
    PROMPT_PLACE,
    PROMPTS,
    Detector,
    Graph,
    Manifest,
    Prompting,
    Recipe,
    TensorSpec,
)
from boxwright_client.class_filter import check_prompts
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import HEAD, GraphBuilder
from boxwright_tools.building.graphs.dynamic_batch import settle_shapes
from boxwright_tools.building.graphs.front import normalised_pixels, with_front
from boxwright_tools.building.graphs.onnx_file import GRAPH_FILE, load_onnx, normalised
from boxwright_tools.building.source_options import SourceOptions, provenance_of
from boxwright_tools.building.sources import hub_export
from boxwright_tools.console import log
from boxwright_tools.datasets.label_files import COCO, choose_labels
from boxwright_tools.repository.prepared_model import Prepared

USUAL_TEMPLATE = f"a photo of a {PROMPT_PLACE}"
# Each costs a slot 2 kB, and the network less than a hundred-thousandth of its work.
USUAL_MOST_PROMPTS = 256
# The pair with the best F1 score on labelled photos. docs/prompts.md has the measurements.
_SCORE_THRESHOLD, _IOU_THRESHOLD = 0.12, 0.3
_PICTURE = "pixel_values"
_OUTPUTS = ("box_vectors", "shifts", "scales", "boxes")
_NORM_EPSILON = 1e-6  # transformers' own
# Added to an empty row's similarity. A real one is from -1 to 1, so the empty row is never the best.
_NEVER_BEST = -4.0


def prepare_prompted(name: str, options: SourceOptions) -> Prepared:
    template = USUAL_TEMPLATE if options.prompt_template is None else options.prompt_template
    if template.count(PROMPT_PLACE) != 1:
        raise BoxwrightError(f"--prompt-template needs one {PROMPT_PLACE} for the prompt: {USUAL_TEMPLATE!r}")
    if options.family or options.multi_label:
        raise BoxwrightError(f"{name} reads text, so --family and --multi-label do not apply to it")
    labels = () if options.labels is None else choose_labels(options.labels, None, None)
    most_prompts = options.max_prompts or max(USUAL_MOST_PROMPTS, len(labels))
    check_prompts(labels, most_prompts)
    model, processor = hub_export.load(name, "AutoModelForZeroShotObjectDetection", "detector")
    recipe = options.override(_recipe(model, processor, options.size))
    prompting = Prompting(
        template=template,
        most_prompts=most_prompts,
        vector_size=model.config.projection_dim,
        score_threshold=_SCORE_THRESHOLD,
        iou_threshold=_IOU_THRESHOLD,
        trial_prompts=labels or COCO[:most_prompts],
    )
    files = _text_files(name, model, prompting)
    export = _export_picture_half(name, model, recipe)
    graph, batched = settle_shapes(
        with_front(normalised(load_onnx(export)), recipe, {_PICTURE: normalised_pixels}), None
    )
    candidates = add_scoring(graph, recipe, prompting)
    detector = Detector(
        recipe=recipe,
        network=(Graph(file=GRAPH_FILE, batched=batched),),
        outputs=(candidates,),
        labels=labels,
        prompting=prompting,
    )
    manifest = Manifest(model=detector, provenance=provenance_of(export, model.config.model_type))
    return Prepared(manifest, {GRAPH_FILE: graph}, files=files)


def add_scoring(graph: onnx.ModelProto, recipe: Recipe, prompting: Prompting) -> TensorSpec:
    """Makes a graph with `_OUTPUTS` take PROMPTS, and give CANDIDATES: each box with its best prompt."""
    vectors, shifts, scales, boxes = _OUTPUTS
    count, batch = surgery.declared_shape(graph.graph.output[0])[1], graph.graph.input[0].type.tensor_type
    batch_side = batch.shape.dim[0].dim_value or surgery.BATCH
    shape = (prompting.most_prompts, prompting.vector_size)
    graph.graph.input.append(surgery.declare(PROMPTS, "float32", shape, batch_side))
    head = GraphBuilder(graph, HEAD)
    prompts = head.transpose(PROMPTS, 0, 2, 1)
    is_empty = head.op("Equal", head.reduce_max(head.op("Abs", prompts), 1), 0.0)
    penalties = head.op("Mul", head.cast(is_empty), _NEVER_BEST)
    similarities = head.op("Add", head.op("MatMul", vectors, prompts), penalties)
    # A box's scale is positive, so its most similar prompt is also the one that scores best.
    logits = head.op("Mul", head.op("Add", head.reduce_max(similarities, 2), shifts), scales)
    classes = head.cast(head.op("ArgMax", similarities, axis=2))
    centres, halves = head.slice(boxes, 2, 0, 2), head.op("Mul", head.slice(boxes, 2, 2, 4), 0.5)
    corners = head.concat([head.op("Sub", centres, halves), head.op("Add", centres, halves)], 2)
    pixels = head.op("Mul", corners, np.array([recipe.width, recipe.height] * 2, np.float32))
    head.op("Concat", pixels, head.op("Sigmoid", logits), classes, axis=2, output=CANDIDATES)
    spec = TensorSpec(CANDIDATES, "float32", (count, 6))
    surgery.replace_all(graph.graph.output, [surgery.declare(spec.name, spec.dtype, spec.shape, batch_side)])
    return spec


def _recipe(model: Any, processor: Any, size: tuple[int, int] | None) -> Recipe:
    side = model.config.vision_config.image_size
    if size not in (None, (side, side)):
        raise BoxwrightError(f"this model was trained at {side}x{side}: leave out --size")
    values = hub_export.normalisation(processor)
    if model.config.model_type == "owlvit":
        resizing: dict[str, object] = {"resize": "stretch", "interpolation": "antialiased_bicubic"}
    else:  # its processor pads to a square, and blurs a large picture before a bilinear resize
        resizing = {
            "resize": "fit",
            "placement": "top_left",
            "pad": (0, 0, 0),
            "interpolation": "antialiased",
        }
    return msgspec.convert({"height": side, "width": side, **values, **resizing}, Recipe)


def _export_picture_half(name: str, model: Any, recipe: Recipe) -> Path:
    import torch

    def boxes_and_vectors(network: Any, pixel_values: Any) -> list[Any]:
        grid = network.image_embedder(pixel_values)[0]
        features, head = grid.flatten(1, 2), network.class_head
        scales = head.elu(head.logit_scale(features)) + 1
        boxes = network.box_predictor(features, grid)
        return [_unit(head.dense0(features)), head.logit_shift(features), scales, boxes]

    size = recipe.height, recipe.width
    examples = {_PICTURE: torch.zeros(2, 3, *size)}
    return hub_export.cached_export(
        name, model, {}, size, lambda: hub_export.to_onnx(name, model, boxes_and_vectors, examples, _OUTPUTS)
    )


def _text_files(name: str, model: Any, prompting: Prompting) -> dict[str, bytes]:
    """The tokenizer, the text's half of the model, and what they make of the trial prompts."""
    import torch

    def vectors(network: Any, input_ids: Any) -> list[Any]:
        clip = getattr(network, network.config.model_type)
        return [_unit(clip.text_projection(clip.text_model(input_ids=input_ids).pooler_output))]

    length = model.config.text_config.max_position_embeddings
    examples = {"input_ids": torch.ones(2, length, dtype=torch.int64)}
    files = {prompting.tokenizer: _tokenizer_file(name, model)}
    files[prompting.encoder] = hub_export.cached_export(
        name, model, {}, None, lambda: hub_export.to_onnx(name, model, vectors, examples, ["vectors"])
    ).read_bytes()
    with tempfile.TemporaryDirectory(prefix="boxwright-") as folder:
        for file, content in files.items():
            (Path(folder) / file).write_bytes(content)
        encoder = TextEncoder(prompting, Path(folder))
    if encoder.most_tokens < 1:
        raise BoxwrightError(f"--prompt-template leaves a prompt none of the model's {length} tokens")
    log.print(
        f"It reads text: a request can have {prompting.most_prompts} prompts of {encoder.most_tokens} tokens "
        f"each, in the template {json.dumps(prompting.template, ensure_ascii=False)}."
    )
    return files | {prompting.trial_vectors: b"".join(encoder.vectors(prompting.trial_prompts))}


def _tokenizer_file(name: str, model: Any) -> bytes:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise BoxwrightError(
            f"cannot load the tokenizer of {name}: {' '.join(str(error).split())}"
        ) from error
    # Where the files are missing, transformers makes a tokenizer that knows no word.
    if len(tokenizer) != model.config.text_config.vocab_size:
        raise BoxwrightError(f"{name} lacks the tokenizer that it was trained with: save its processor there")
    return str(tokenizer.backend_tokenizer.to_str()).encode()


def _unit(vectors: Any) -> Any:
    return vectors / (vectors.norm(dim=-1, keepdim=True) + _NORM_EPSILON)
