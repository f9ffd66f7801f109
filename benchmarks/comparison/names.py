"""Names that the rivals' configs, models and clients share."""

# The tensors of a stock YOLOv8 export.
STOCK_INPUT = "images"
STOCK_OUTPUT = "output0"

SOURCE_SIZE = "source_size"
SIDE_PARAMETER = "side"
# The folder that `build` wrote, whose graph the tuned ensemble runs.
NETWORK_PARAMETER = "network"
