"""A GPU for machines that have none: the real kernels and the real `boxwright.cuda`, run on the CPU."""

from contextlib import contextmanager

import pytest

from boxwright.cuda import quick_calls
from boxwright.cuda.decoding import SWITCH_VARIABLE, decoder, nvdec_check
from boxwright.cuda.driver import cu
from boxwright.cuda.engines import plans, tensorrt_api
from boxwright.cuda.engines.plan_cache import CachedEngine
from boxwright.cuda.kernels import compiler
from tests.support.emulator.driver import Driver
from tests.support.emulator.engines import TENSORRT, OnnxEngine
from tests.support.emulator.kernels import compile_for_cpu
from tests.support.programs import require

_ENSURE_ENGINE, _FIND_ENGINE = plans.ensure_engine, plans.find_engine


@contextmanager
def emulated_gpu():
    """In this process only. A fault that nothing waited for fails on leaving."""
    require("g++")
    driver = Driver()
    with pytest.MonkeyPatch.context() as patch:
        for name in dir(driver):
            if name.startswith("cu"):
                patch.setattr(cu, name, getattr(driver, name))
        for name in dir(quick_calls):
            if name.startswith("cu") and name != "cu":
                patch.setattr(quick_calls, name, getattr(driver, name))
        _replace_nvrtc(patch, driver)
        _replace_tensorrt(patch, driver)
        _replace_decoders(patch)
        yield driver
        reported = driver.fault
        driver.finish()
        assert driver.fault == reported, driver.fault


def emulate_builds(patch, driver, spoil=lambda name, values: values):
    """Engines then go through the real cache and its check. A plan is its largest batch and its graph."""

    def build_plan(graph, max_batch, *_):
        return bytes([max_batch]) + (graph if isinstance(graph, bytes) else graph.read_bytes())

    def load_engine(file, _):
        plan = file.read_bytes()
        return OnnxEngine(driver, plan[1:], plan[0], spoil)

    patch.setattr(plans, "ensure_engine", _ENSURE_ENGINE)
    patch.setattr(plans, "find_engine", _FIND_ENGINE)
    patch.setattr(plans, "build_plan", build_plan)
    patch.setattr(plans, "load_engine", load_engine)


def _replace_nvrtc(patch, driver):
    class LaunchArguments(compiler._LaunchArguments):
        def __init__(self, arguments):
            super().__init__(arguments)
            driver.layouts[self.address] = self.fill.func.__self__.format

    patch.setattr(compiler, "_LaunchArguments", LaunchArguments)
    patch.setattr(compiler, "_load", lambda name, *_: compile_for_cpu(compiler.SOURCES / f"{name}.cu"))


def _replace_tensorrt(patch, driver):
    graphs = {}

    def ensure_engine(graph, max_batch, *_):
        plan = graph.constants or graph.graph
        graphs[plan] = graph.read(), max_batch
        return CachedEngine(plan, None)

    patch.setattr(tensorrt_api, "load_tensorrt", lambda: TENSORRT)
    patch.setattr(plans, "ensure_engine", ensure_engine)
    patch.setattr(plans, "load_engine", lambda file, _: OnnxEngine(driver, *graphs[file]))
    patch.setattr(plans, "find_engine", lambda *_: None)


def _replace_decoders(patch):
    """There are no JPEG engines. Files go through the host, which is far quicker than emulated kernels."""
    patch.setenv(SWITCH_VARIABLE, "off")
    patch.setattr(decoder.PictureDecoder, "_open_kernels", lambda _: None)
    patch.setattr(decoder.PictureDecoder, "_warm_up", lambda *_: None)
    patch.setattr(nvdec_check, "nvdec_fault", lambda *_: None)
