"""Detect objects in an H.264 video without Boxwright's client."""

import argparse
import json
import math
import secrets
import struct

import av
import numpy as np
import tritonclient.grpc as triton
from av.bitstream import BitStreamFilterContext

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("video")
parser.add_argument("url", nargs="?", default="localhost:8001")
arguments = parser.parse_args()

client = triton.InferenceServerClient(arguments.url)
config = client.get_model_config(arguments.model).config
labels, video_model = (json.loads(config.parameters[name].string_value) for name in ("labels", "video_model"))
sequence_id = secrets.randbits(62) + 1

# The server sees only packets, so it must be told how the file says that they are to be shown.
parameters: dict[str, str | float] = {"codec": "h264", "score_threshold": 0.4}
with av.open(arguments.video) as container:
    stream = container.streams.video[0]
    if stream.sample_aspect_ratio:
        parameters["pixel_aspect"] = float(stream.sample_aspect_ratio)
    if matrix := next(container.decode(stream)).side_data.get("DISPLAYMATRIX"):
        right_x, right_y, down_x, down_y = struct.unpack_from("=2i4x2i", bytes(matrix))
        parameters["mirrored"] = mirrored = right_x * down_y < right_y * down_x
        angle = math.atan2(-right_y, -right_x if mirrored else right_x)
        parameters["rotation"] = round(math.degrees(angle) / 90) % 4 * 90

with av.open(arguments.video) as container:
    stream = container.streams.video[0]
    annex_b = BitStreamFilterContext("h264_mp4toannexb", stream)
    # The last that `demux` gives is empty. It ends the sequence, which brings the frames that were held.
    for number, demuxed in enumerate(container.demux(stream)):
        is_last = demuxed.size == 0
        packets = [] if is_last else annex_b.filter(demuxed)
        microseconds = [round(1e6 * float(stream.time_base or 0) * (each.pts or 0)) for each in packets]
        inputs = [
            triton.InferInput(name, [1, len(packets)], datatype).set_data_from_numpy(values[None])
            for name, datatype, values in [
                ("packets", "BYTES", np.array([bytes(each) for each in packets], object)),
                ("packet_times", "INT64", np.array(microseconds, np.int64)),
                ("key_frames", "BOOL", np.array([each.is_keyframe for each in packets], bool)),
            ]
        ]
        reply = client.infer(
            video_model,
            inputs,
            sequence_id=sequence_id,
            sequence_start=number == 0,
            sequence_end=is_last,
            parameters=parameters,
        )
        detected = reply.as_numpy("frame_times")[reply.as_numpy("frame_fates") == 0]
        counts, classes, boxes = (
            reply.as_numpy(name)[0] for name in ("num_dets", "det_classes", "det_boxes")
        )
        for frame, time in enumerate(detected):
            for row in range(counts[frame, 0]):
                print(f"{time / 1e6:.3f}", labels[classes[frame, row]], boxes[frame, row].round().tolist())
