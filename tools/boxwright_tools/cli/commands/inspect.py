from boxwright_tools.cli import source_flags
from boxwright_tools.console import out


def command(
    source: source_flags.Source,
    family: source_flags.Family = None,
    size: source_flags.Size = None,
    labels: source_flags.Labels = None,
    keypoints: source_flags.Keypoints = None,
    oriented: source_flags.Oriented = False,
    skip_checks: source_flags.SkipChecks = False,
) -> None:
    """Show a model's tensors, its family and recipe, and anything that TensorRT cannot build."""
    from boxwright_tools.building.inspection import inspect_source

    options = source_flags.source_options(
        family, size, labels, skip_checks=skip_checks, keypoints=keypoints, oriented=oriented
    )
    for line in inspect_source(source, options):
        out.print(line)
