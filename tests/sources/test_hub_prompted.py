"""OWL-ViT and OWLv2 with random weights, against `transformers`."""

import string

import numpy as np
import pytest
import torch
import transformers
from skimage import data

from boxwright.pipeline.detection import open_pipeline
from boxwright_client import BoxwrightError
from boxwright_client.contract import parse_parameters
from boxwright_tools.building import sources
from boxwright_tools.building.source_options import SourceOptions

SIDE = 64
LETTERS = [*string.ascii_lowercase, *string.digits]
TOKENS = ["!", *LETTERS, *(f"{letter}</w>" for letter in LETTERS), "<|startoftext|>", "<|endoftext|>"]


def save_small_model(folder, kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        text_config={"vocab_size": len(TOKENS), "max_position_embeddings": 32, **sizes},
        vision_config={"image_size": SIDE, "patch_size": 16, **sizes},
        projection_dim=16,
    )
    model = getattr(transformers, f"{kind}ForObjectDetection")(config).eval()
    for weight in (*model.class_head.parameters(), *model.box_head.parameters()):
        torch.nn.init.normal_(weight, std=0.1)
    processor = getattr(transformers, f"{kind}Processor")(
        getattr(transformers, f"{kind}ImageProcessor")(size={"height": SIDE, "width": SIDE}),
        transformers.CLIPTokenizer({token: at for at, token in enumerate(TOKENS)}, [], pad_token="!"),
    )
    processor.tokenizer.model_max_length = 32
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


@pytest.mark.parametrize("kind", [pytest.param("OwlViT", marks=pytest.mark.slow), "Owlv2"])
def test_it_gives_what_transformers_gives(tmp_path, kind):
    model, processor = save_small_model(tmp_path / "hub", kind)
    options = SourceOptions(prompt_template="my {} 1", max_prompts=5)
    sources.prepare(str(tmp_path / "hub"), options).save(tmp_path)
    # OWLv2 resizes in a way of its own, which no recipe matches exactly, so its picture is only padded.
    step = 8 if kind == "Owlv2" else 3
    picture, prompts = np.ascontiguousarray(data.astronaut()[:384:step, ::step]), ["cup", "Hard hat", "dog"]
    with torch.inference_mode():
        text = [[f"my {prompt} 1" for prompt in prompts]]
        outputs = model(**processor(text=text, images=picture, return_tensors="pt"))
    (theirs,) = processor.post_process_grounded_object_detection(outputs, 0, [picture.shape[:2]])
    asked = parse_parameters({"classes": ",".join(prompts), "score_threshold": 0, "iou_threshold": 1})
    with open_pipeline(tmp_path) as pipeline:
        (found,) = pipeline.detect([picture], asked)
    boxes = theirs["boxes"].numpy().clip(0, picture.shape[1::-1] * 2)
    rows = np.abs(found.boxes[:, None] - boxes).sum(axis=2).argmin(axis=1)
    seen = (found.boxes[:, 2:] > found.boxes[:, :2]).all(axis=1)  # not wholly in the padding
    assert seen.sum() >= 12 and len(set(found.class_ids)) > 1
    assert found.boxes == pytest.approx(boxes[rows], abs=0.1)
    assert found.scores[seen] == pytest.approx(theirs["scores"].numpy()[rows[seen]], abs=2e-3)
    assert found.class_ids[seen].tolist() == theirs["labels"][rows[seen]].tolist()


def test_a_template_needs_a_place_for_the_prompt(tmp_path):
    transformers.OwlViTConfig().save_pretrained(tmp_path)
    with pytest.raises(BoxwrightError, match="--prompt-template needs one"):
        sources.prepare(str(tmp_path), SourceOptions(prompt_template="a photo"))
