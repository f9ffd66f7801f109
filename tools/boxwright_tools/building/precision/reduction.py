"""A build's precision step, from options to a checked model."""

from dataclasses import replace
from pathlib import Path

import msgspec

from boxwright.manifest import BuilderOptions, Detector, Limits, Precision
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.precision.accuracy_gate import AccuracyGate
from boxwright_tools.building.precision.checkset import open_checkset
from boxwright_tools.building.precision.conversion import Conversion
from boxwright_tools.building.precision.crops import on_crops
from boxwright_tools.building.precision.default_check import check_half, survey_pictures
from boxwright_tools.building.precision.layers import names_like
from boxwright_tools.building.precision.mixed_precision import within_budget
from boxwright_tools.building.precision.options import PrecisionOptions
from boxwright_tools.building.precision.tensorrt_support import check_ready, check_request
from boxwright_tools.console import log
from boxwright_tools.datasets import sample_pictures
from boxwright_tools.datasets.image_files import list_images
from boxwright_tools.repository import prepared_model
from boxwright_tools.repository.prepared_model import Prepared

_FEWEST_CALIBRATION_IMAGES = 8
_SURVEY_IMAGES = 4


def apply_options(prepared: Prepared, options: PrecisionOptions, builder: BuilderOptions) -> Prepared:
    """All that `build` does about precision and TensorRT. The manifest's `serving` must be final."""
    shapes = prepared.manifest.builder.shapes | builder.shapes
    manifest = msgspec.structs.replace(
        prepared.manifest, builder=msgspec.structs.replace(builder, shapes=shapes)
    )
    check_request(manifest, builder, options.precision)
    prepared = replace(prepared, manifest=manifest)
    check_ready(prepared)
    return reduce_precision(prepared, options)


def reduce_precision(prepared: Prepared, options: PrecisionOptions) -> Prepared:
    """The model in the precision asked for, or an error if that is not accurate enough. Reports on stderr."""
    manifest = prepared.manifest
    if isinstance(manifest.model, Detector) and manifest.model.stages:
        return _reduce_chain(prepared, options)
    options = replace(options, precision=options.precision or _default_precision(prepared))
    assert options.precision is not None
    if options.precision == manifest.precision:
        unused = replace(options, calibration=None, check_images=None) if prepared.checked else options
        _refuse_unused(unused, manifest.precision)
        return prepared
    _require_reducible(prepared, options)
    options.check()
    reduced = (
        _gated(prepared, options, options.images) if options.images else _without_images(prepared, options)
    )
    return replace(reduced, manifest=msgspec.structs.replace(manifest, precision=options.precision))


def _reduce_chain(chain: Prepared, options: PrecisionOptions) -> Prepared:
    """Reduces each network separately, so that each is held to its own budget."""
    earlier, stage, network = prepared_model.split_last_stage(chain)
    reduced = reduce_precision(earlier, _with_own_patterns(options, earlier, network))
    precision = options.precision or _default_precision(network)
    options = _with_own_patterns(replace(options, precision=precision), network, earlier)
    try:
        if precision == network.manifest.precision:
            # The detector has used the images, so only patterns for this network's layers are unused.
            _refuse_unused(
                PrecisionOptions(keep_fp32=options.keep_fp32, keep_fp16=options.keep_fp16), precision
            )
        else:
            _require_reducible(network, options)
            log.print(f"the {stage.name} stage:")
            with on_crops(options, earlier, stage.class_ids) as with_crops:
                network = reduce_precision(network, with_crops)
    except BoxwrightError as error:
        raise BoxwrightError(f"the {stage.name} stage: {error}") from error
    return prepared_model.join_stage(reduced, stage, network)


def _with_own_patterns(options: PrecisionOptions, own: Prepared, other: Prepared) -> PrecisionOptions:
    """Drops the patterns that match only `other`. One that matches neither stays, so that it is refused."""

    def kept(patterns: tuple[str, ...]) -> tuple[str, ...]:
        ours, theirs = own.graphs.values(), other.graphs.values()
        return tuple(each for each in patterns if names_like(each, ours) or not names_like(each, theirs))

    return replace(options, keep_fp32=kept(options.keep_fp32), keep_fp16=kept(options.keep_fp16))


def _refuse_unused(options: PrecisionOptions, precision: Precision) -> None:
    if flags := options.given_flags():
        raise BoxwrightError(f"{flags[0]} has no effect, as this model stays in {precision}")


def _default_precision(prepared: Prepared) -> Precision:
    manifest = prepared.manifest
    convertible = isinstance(manifest.model, Detector) and not prepared.plans and manifest.precision == "fp32"
    return "fp16" if convertible and manifest.serving.device == "gpu" else manifest.precision


def _require_reducible(prepared: Prepared, options: PrecisionOptions) -> None:
    manifest = prepared.manifest
    if prepared.plans:
        raise BoxwrightError("an engine's precision was fixed when it was built: leave out --precision")
    if manifest.precision != "fp32":
        raise BoxwrightError(
            f"this graph is already in {manifest.precision}: leave out --precision, or export it in FP32"
        )
    if not isinstance(manifest.model, Detector) and (options.quantises or options.images):
        raise BoxwrightError(
            "with --tensors the preprocessing is unknown, so images cannot calibrate or check the graph: "
            "use --precision fp16 alone, or quantise the graph first"
        )


def _gated(prepared: Prepared, options: PrecisionOptions, images: Path) -> Prepared:
    limits, precision = prepared.manifest.serving.limits, str(options.precision).upper()
    calibration = _calibration_images(options.calibration, limits) if options.quantises else []
    known_good = calibration if images == options.calibration else []
    checkset = open_checkset(images, options.annotations, limits, known_good)
    surveyed = sample_pictures.spread(checkset.images, _SURVEY_IMAGES)
    conversion = Conversion(prepared, options, sample_pictures.pictures(surveyed, limits))
    if options.quantises and not conversion.reducible:
        raise BoxwrightError(f"no layer of this graph can be put in {precision}: use --precision fp16")
    gate = AccuracyGate(prepared, checkset, options)
    if calibration:
        conversion.calibrate(calibration)
    mix = within_budget(conversion, gate, precision)
    _report(conversion, mix.reduced, precision)
    if sensitive := [name for name in conversion.reducible if name not in mix.reduced]:
        log.print(f"kept in {'FP16' if options.quantises else 'FP32'} as sensitive: {', '.join(sensitive)}")
    log.print(f"check passed: the model {gate.describe(mix.loss)}")
    return mix.prepared


def _without_images(prepared: Prepared, options: PrecisionOptions) -> Prepared:
    pictures = survey_pictures(prepared.manifest)
    conversion = Conversion(prepared, options, pictures)
    reduced = conversion.mix(conversion.reducible)
    verdict = check_half(prepared, reduced, pictures, compare=not options.skip_photos)
    _report(conversion, conversion.reducible, "FP16")
    log.print(verdict)
    return reduced


def _calibration_images(folder: Path | None, limits: Limits) -> list[Path]:
    images = sample_pictures.readable(list_images(folder), limits) if folder else []
    if len(images) < _FEWEST_CALIBRATION_IMAGES:
        raise BoxwrightError(
            f"{folder} has {len(images)} readable images, and calibration needs at least "
            f"{_FEWEST_CALIBRATION_IMAGES}; a few hundred are better"
        )
    return images


def _report(conversion: Conversion, reduced: list[str], precision: str) -> None:
    share = conversion.share_of_work(reduced)
    log.print(f"{precision}: {len(reduced)} of {conversion.layer_count} layers, with {share:.0%} of the work")
    if names := conversion.held_back_by_range():
        log.print(f"kept in FP32 for values out of FP16's range: {len(names)} of the nodes, first {names[0]}")
