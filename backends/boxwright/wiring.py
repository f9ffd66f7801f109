"""The tensors that each stage takes and gives. Configs are written from this, and the stages keep to it."""

from typing import NamedTuple

from boxwright.answers import answer_outputs
from boxwright.manifest import Field, Manifest, Stage, Tensors, TensorSpec
from boxwright_client import contract
from boxwright_client.video import protocol

# Config parameters that the backend reads.
STAGE_PARAMETER = "stage"
SERVED_NAME_PARAMETER = "served_name"  # the name that clients call, for metric labels

# FP32 [K,7]: the kept rows of CANDIDATES, each followed by its row number.
KEPT = "kept"

_PICTURES = (
    TensorSpec(contract.IMAGE, "bytes", (1,)),
    TensorSpec(contract.IMAGE_BASE64, "bytes", (1,)),
    TensorSpec(contract.FRAME, "uint8", (-1, -1, 3)),
)
_NUM_DETS = TensorSpec(contract.NUM_DETS, "int32", (1,))
_BOXES = (
    _NUM_DETS,
    TensorSpec(contract.DET_BOXES, "float32", (-1, 4)),
    TensorSpec(contract.DET_SCORES, "float32", (-1,)),
    TensorSpec(contract.DET_CLASSES, "int32", (-1,)),
)
_IMAGE_SIZE = TensorSpec(contract.IMAGE_SIZE, "int32", (2,))
_MASKS = TensorSpec(contract.DET_MASKS, "bytes", (-1,))
_PARENTS = TensorSpec(contract.DET_PARENTS, "int32", (-1,))
_KEPT = TensorSpec(KEPT, "float32", (-1, 7))
_PACKETS = (
    TensorSpec(protocol.PACKETS, "bytes", (-1,)),
    TensorSpec(protocol.PACKET_TIMES, "int64", (-1,)),
    TensorSpec(protocol.KEY_FRAMES, "bool", (-1,)),
)
_FRAMES = (
    TensorSpec(protocol.FRAME_TIMES, "int64", (-1,)),
    TensorSpec(protocol.FRAME_FATES, "uint8", (-1,)),
    TensorSpec(protocol.RUNS, "bytes", (1,)),
)


class StagePorts(NamedTuple):
    """Shapes leave out the batch axis. In an ensemble a tensor has the same name in every step."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # Inputs that a stage needs only when it is sent real tensors. Our ensembles send it tokens instead.
    beside_tensors: tuple[TensorSpec, ...] = ()


def stages(manifest: Manifest) -> tuple[Stage, ...]:
    """The Python models that serve this manifest, in the order that a request passes through them."""
    if isinstance(manifest.model, Tensors):
        return ("tensors",)
    if manifest.serving.layout == "fused":
        return ("fused",)
    steps: tuple[Stage, ...] = ("preprocess", "engine", "postprocess")
    return (*steps, "masks") if manifest.model.serves_masks else steps


def ports(manifest: Manifest, stage: Stage) -> StagePorts:
    """One stage's inputs and outputs. To clients, a whole ensemble has those of "fused"."""
    model = manifest.model
    if isinstance(model, Tensors):
        return StagePorts(model.inputs, model.outputs)
    if stage == "video":
        each_frame = (
            TensorSpec(each.name, each.dtype, (-1, *each.shape)) for each in ports(manifest, "fused").outputs
        )
        return StagePorts(_PACKETS, (*_FRAMES, *each_frame))
    # Between steps these are flat, and hold either the tensor or a token (serving/tokens.py).
    pixels, candidates, *mask_sources = (
        TensorSpec(spec.name, spec.dtype, (-1,)) for spec in (model.pixels, *model.outputs)
    )
    objects = (
        *_BOXES,
        *map(_field_output, model.served_fields),
        *([_PARENTS] if model.serves_parents else []),
        *answer_outputs(model.served_answers),
    )
    return {
        "fused": StagePorts(_PICTURES, (*objects, _IMAGE_SIZE, *([_MASKS] if model.serves_masks else []))),
        "preprocess": StagePorts(_PICTURES, (pixels, _IMAGE_SIZE)),
        "engine": StagePorts((pixels,), (candidates, *mask_sources), (_IMAGE_SIZE,)),
        "postprocess": StagePorts(
            (candidates,), (*objects, *([_KEPT] if model.serves_masks else [])), (_IMAGE_SIZE,)
        ),
        # If only a later detector has masks, the candidates are there to carry the token.
        "masks": StagePorts((_KEPT, *(mask_sources or [candidates])), (_MASKS,), (_IMAGE_SIZE,)),
    }[stage]


def _field_output(field: Field) -> TensorSpec:
    return TensorSpec(field.output, contract.FIELDS[field.output].dtype, (-1, *field.shape))
