"""A runner's video streams: each has a decoder, and its frames join the batches as pictures."""
