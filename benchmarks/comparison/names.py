"""Names that the rivals' configs, models and clients share."""

# The tensors of a stock YOLOv8 export.
STOCK_INPUT = "images"
STOCK_OUTPUT = "output0"

SOURCE_SIZE = "source_size"
SIDE_PARAMETER = "side"
# In the bound's version folder. With a manifest at the top, the server would take the model for its own.
NETWORK_FOLDER = "network"
