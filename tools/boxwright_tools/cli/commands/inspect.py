from boxwright_tools.cli import source_flags
from boxwright_tools.console import out


def command(
    source: source_flags.Source,
    family: source_flags.Family = None,
    size: source_flags.Size = None,
    labels: source_flags.Labels = None,
) -> None:
    """Show a model's tensors, its family and recipe, and anything that TensorRT cannot build."""
    from boxwright_tools.building.inspection import inspect_source

    for line in inspect_source(source, source_flags.source_options(family, size, labels)):
        out.print(line)
