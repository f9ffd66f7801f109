"""What an exporter recorded beside the model. Values are text, as in an ONNX file."""

from boxwright_tools.prepared.labels import choose_labels, embedded_labels
from boxwright_tools.prepared.source_options import SourceOptions


def labels_of(metadata: dict[str, str], options: SourceOptions) -> tuple[str, ...]:
    """The user's, else the file's. Only the file's own names tell how many there should be."""
    embedded = embedded_labels(metadata)
    return choose_labels(options.labels, embedded, len(embedded) if embedded else None)


def with_chosen_labels(metadata: dict[str, str], options: SourceOptions) -> dict[str, str]:
    """With --labels as `names`, in the form that Ultralytics writes and reads."""
    if options.labels is None:
        return metadata
    return {**metadata, "names": str(dict(enumerate(labels_of(metadata, options))))}
