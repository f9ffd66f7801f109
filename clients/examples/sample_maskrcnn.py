"""Send one picture to a segmenter, and draw its masks: python sample_maskrcnn.py -i test.jpg -o out.jpg"""

import argparse
import sys
from pathlib import Path

from PIL import Image

from boxwright_client import BoxwrightError, Client, draw


def segment(url: str, model: str, picture: Path, result: Path, score: float) -> None:
    with Client(url) as client:
        # Mask R-CNN is usually run with this IoU, which is below a request's default.
        found = client.detect(model, picture, score_threshold=score, iou_threshold=0.5)
    if found.masks is None:
        raise BoxwrightError(f"the model {model!r} makes no masks; name a segmenter with -m")
    Image.fromarray(draw(picture, found)).save(result)
    for label, confidence in zip(found.labels, found.scores, strict=True):
        print(f"{repr(label)[1:-1]} {confidence:.2f}")  # repr disarms any escape codes
    print(f"Drew {len(found.masks)} masks in {result}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("-i", "--image", type=Path, default="test.jpg", help="the picture to send")
    parser.add_argument("-o", "--output", type=Path, default="test_out.jpg", help="the picture to write")
    parser.add_argument("-u", "--url", default="localhost:8001", help="the server's gRPC address")
    parser.add_argument("-m", "--model", default="maskrcnn", help="a segmenter, built without --tensors")
    parser.add_argument("--score", type=float, default=0.7, help="draw what scores above this")
    arguments = parser.parse_args()
    try:
        segment(arguments.url, arguments.model, arguments.image, arguments.output, arguments.score)
    except (BoxwrightError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
