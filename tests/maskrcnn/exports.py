"""One torchvision Mask R-CNN, exported in each layout that Boxwright reads.

MMDeploy's and the Model Zoo's own graphs cannot be had offline. These have their inputs, outputs and
preprocessing around torchvision's network.
"""

import warnings

import torch
from torch.nn import functional
from torchvision.models.detection.image_list import ImageList

ROWS = 80  # as in OpenPPL's sample


def find(model, normalised):
    images = ImageList(normalised, [normalised.shape[-2:]])
    features = model.backbone(normalised)
    proposals, _ = model.rpn(images, features)
    (found,), _ = model.roi_heads(features, proposals, images.image_sizes)
    return found


def paste_as_mmdetection(planes, boxes, height, width):
    """[N,1,h,w] planes to [N,H,W] booleans, sampled at pixel centres."""
    corner, side = boxes[:, None, None, :2], (boxes[:, 2:] - boxes[:, :2])[:, None, None]
    ys, xs = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    centres = torch.stack([xs, ys], dim=2).float() + 0.5
    grid = (centres - corner) / side.clamp(min=1e-3) * 2 - 1
    return functional.grid_sample(planes, grid, align_corners=False)[:, 0] >= 0.5


class MmdeployLayout(torch.nn.Module):
    def __init__(self, model, full_size):
        super().__init__()
        self.model, self.full_size = model, full_size

    def forward(self, normalised):
        found = find(self.model, normalised)
        dets = filled(torch.cat([found["boxes"], found["scores"][:, None]], dim=1), (5,))
        labels = filled(found["labels"], ()) - 1
        planes = filled(found["masks"], (1, 28, 28))
        if self.full_size:
            return (
                dets[None],
                labels[None],
                paste_as_mmdetection(planes, dets[:, :4], *normalised.shape[-2:])[None],
            )
        return dets[None], labels[None], planes[None, :, 0]


def filled(rows, shape):
    return torch.cat([rows, torch.zeros(ROWS, *shape, dtype=rows.dtype)])[:ROWS]


class ZooLayout(torch.nn.Module):
    """Takes BGR less the Zoo's mean. That is folded into the first convolution, and rows come worst first."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.convert = torch.nn.Conv2d(3, 3, 1)
        mean, std = (
            255 * torch.tensor(side) for side in (model.transform.image_mean, model.transform.image_std)
        )
        self.convert.weight.data = (torch.eye(3).flip(1) / std[:, None])[:, :, None, None]
        self.convert.bias.data = (torch.tensor([122.7717, 115.9465, 102.9801]) - mean) / std

    def forward(self, image):
        found = find(self.model, self.convert(image[None]))
        return tuple(found[name].flip(0) for name in ("boxes", "labels", "scores", "masks"))


def export(module, example, path, opset, **names):
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.eval(), (example,), path, opset_version=opset, dynamo=False, **names)
    return path


def export_torchvision(model, picture, path):
    """`picture` is [3,H,W] in 0-1."""
    names = {"input_names": ["images_tensors"], "output_names": ["boxes", "labels", "scores", "masks"]}
    return export(model, [picture], path, 11, dynamic_axes={"images_tensors": [1, 2]}, **names)


def export_mmdeploy(model, picture, path, full_size=False, dynamic=True):
    names = {"input_names": ["input"], "output_names": ["dets", "labels", "masks"]}
    axes = {"input": {2: "height", 3: "width"}} if dynamic else None
    normalised = model.transform.normalize(picture)[None]
    opset = 16 if full_size else 11
    return export(MmdeployLayout(model, full_size), normalised, path, opset, dynamic_axes=axes, **names)


def export_zoo(model, picture, path):
    axes = {"image": {1: "height", 2: "width"}}
    return export(ZooLayout(model), picture * 255 - 115, path, 11, input_names=["image"], dynamic_axes=axes)
