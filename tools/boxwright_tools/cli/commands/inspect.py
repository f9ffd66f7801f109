from boxwright_tools.cli import precision_flags, source_flags
from boxwright_tools.console import out, printable


def command(
    source: source_flags.Source,
    family: source_flags.Family = None,
    size: source_flags.Size = None,
    labels: source_flags.Labels = None,
    keypoints: source_flags.Keypoints = None,
    oriented: source_flags.Oriented = False,
    skip_checks: source_flags.SkipChecks = False,
    then: source_flags.Then = None,
    then_for: source_flags.ThenFor = None,
    then_labels: source_flags.ThenLabels = None,
    check_images: precision_flags.CheckImages = None,
    channel_order: source_flags.ChannelOrder = None,
    mean: source_flags.Mean = None,
    std: source_flags.Std = None,
    anchor_sizes: source_flags.AnchorSizes = None,
    anchor_ratios: source_flags.AnchorRatios = None,
    alphabet: source_flags.Alphabet = None,
    blank: source_flags.Blank = None,
    ctc: source_flags.Ctc = None,
) -> None:
    """Show a model's tensors, its family and recipe, and anything that TensorRT cannot build."""
    from boxwright_tools.building.inspection import inspect_source

    options = source_flags.source_options(
        family=family,
        size=size,
        labels=labels,
        skip_checks=skip_checks,
        keypoints=keypoints,
        oriented=oriented,
        trial_images=check_images,
        channel_order=channel_order,
        mean=mean,
        std=std,
        anchor_sizes=anchor_sizes,
        anchor_ratios=anchor_ratios,
        alphabet=alphabet,
        blank=blank,
        ctc=ctc,
    )
    stages = source_flags.stage_options(then, then_for, then_labels)
    for line in inspect_source(source, options, stages):
        out.print(printable(line))
