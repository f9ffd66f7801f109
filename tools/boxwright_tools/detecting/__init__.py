"""The parts of `boxwright detect`: inputs, video, results and the files that they go to."""
