"""Tells a Hugging Face model's task from its configuration, before any weights are fetched."""

from typing import Any

from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families import other_tasks

# By the names of transformers' own tables, MODEL_FOR_..._MAPPING_NAMES. The first that lists a class decides.
_TASKS = {
    "ZERO_SHOT_OBJECT_DETECTION": other_tasks.OPEN_VOCABULARY,
    "DEPTH_ESTIMATION": other_tasks.DEPTH,
    "SEMANTIC_SEGMENTATION": other_tasks.SEMANTIC,
    "UNIVERSAL_SEGMENTATION": other_tasks.MASK_SETS,
    "MASK_GENERATION": other_tasks.PROMPTED_MASKS,
    "ZERO_SHOT_IMAGE_CLASSIFICATION": other_tasks.IMAGE_TEXT,
    "IMAGE_TO_IMAGE": other_tasks.IMAGE_TO_IMAGE,
    "VIDEO_CLASSIFICATION": "a video classifier",
    "IMAGE_TEXT_TO_TEXT": "a model that writes text about a picture",
    "SPEECH_SEQ_2_SEQ": other_tasks.AUDIO,
    "CTC": other_tasks.AUDIO,
    "CAUSAL_LM": other_tasks.LANGUAGE,
    "MASKED_LM": other_tasks.LANGUAGE,
}


def read_config(name: str) -> dict[str, Any]:
    """The model's config.json. Empty if it cannot be read; loading the model then reports why."""
    import transformers

    try:
        return dict(transformers.PretrainedConfig.get_config_dict(name)[0])
    except (OSError, ValueError, TypeError):
        return {}


def is_classifier(config: dict[str, Any]) -> bool:
    is_timm = config.get("model_type") == "timm_wrapper"
    return is_timm or "ForImageClassification" in str(config.get("architectures"))


def is_backbone(config: dict[str, Any]) -> bool:
    """Whether it is an image classifier's network without a head, as DINOv2 is."""
    kind = config.get("model_type")
    is_bare = isinstance(kind, str) and config.get("architectures") == [_table("").get(kind)]
    return is_bare and kind in _table("IMAGE_CLASSIFICATION") and "text_config" not in config


def reads_text(config: dict[str, Any]) -> bool:
    return config.get("model_type") in ("owlvit", "owlv2")


def refuse_other_task(name: str, config: dict[str, Any], as_classifier: bool) -> None:
    """Raises for a model that is clearly of another task. Loading the weights settles any doubtful case."""
    kind, listed = config.get("model_type"), config.get("architectures")
    if not isinstance(kind, str) or kind in _table("OBJECT_DETECTION") or is_classifier(config):
        return
    architecture = str(listed[0]) if isinstance(listed, list) and listed else ""
    task = next((task for table, task in _TASKS.items() if _lists(table, kind, architecture)), None)
    if task is None and as_classifier and kind in _table("IMAGE_CLASSIFICATION"):
        return
    if task is None and "auto_map" in config:
        task = "a model that needs its own code from the hub, which is never run"
    what = (
        f"{task} ({architecture or kind:.80})"
        if task
        else f"a {architecture or kind:.80}, which is neither a detector nor a classifier"
    )
    raise BoxwrightError(
        f"{name} is {what}. Boxwright builds DETR-style detectors, OWL-ViT, OWLv2 and image classifiers from "
        "Hugging Face; export any other model to ONNX, which --tensors serves as it is"
    )


def _table(task: str) -> dict[str, Any]:
    """From a model's type to the name of its class, or to several. With no task, the class has no head."""
    from transformers.models.auto import modeling_auto

    return dict(getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES" if task else "MODEL_MAPPING_NAMES"))


def _lists(task: str, kind: str, architecture: str) -> bool:
    names = _table(task).get(kind, ())
    return bool(names) and (
        not architecture or architecture in ((names,) if isinstance(names, str) else names)
    )
