"""Detect with NVIDIA's client alone: python plain_tritonclient.py MODEL PICTURE [HOST:PORT]"""

import json
import sys
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton


def main(model: str, picture: str, url: str = "localhost:8001") -> None:
    image = triton.InferInput("image", [1, 1], "BYTES")
    image.set_data_from_numpy(np.array([[Path(picture).read_bytes()]], dtype=object))
    with triton.InferenceServerClient(url) as client:
        reply = client.infer(model, [image], parameters={"score_threshold": 0.4})
        config = client.get_model_config(model, reply.get_response().model_version).config
    labels = json.loads(config.parameters["labels"].string_value)
    boxes, scores, classes = (reply.as_numpy(name)[0] for name in ("det_boxes", "det_scores", "det_classes"))
    for row in range(reply.as_numpy("num_dets")[0, 0]):
        label = repr(labels[classes[row]])[1:-1]  # repr disarms any escape codes
        print(label, f"{scores[row]:.2f}", boxes[row].round().tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
