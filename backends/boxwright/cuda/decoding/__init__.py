"""Brings pictures onto the GPU."""

# "off" leaves the GPU's JPEG engines unused, as on a card that has none.
SWITCH_VARIABLE = "BOXWRIGHT_JPEG_ENGINES"
