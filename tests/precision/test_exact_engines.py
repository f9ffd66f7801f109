"""Serving from general engines until the exact ones are made. The emulator plays full TensorRT."""

from contextlib import closing, contextmanager, suppress
from unittest.mock import MagicMock

import msgspec
import numpy as np
import pytest

from boxwright.cuda.engines import builder_process, plans, provision, tensorrt_api
from boxwright.devices import open_lanes
from boxwright.manifest import Serving
from boxwright.pipeline.detection import Pipeline
from boxwright_client.errors import BoxwrightError
from tests.support.graphs import blob_detector, blob_picture, with_wide_shape

pytest.importorskip("cuda.bindings")

from boxwright.cuda import engine_builder
from tests.support.emulator import emulate_builds, emulated_gpu

BLOBS = with_wide_shape(blob_detector, 32, serving=Serving(device="gpu", max_batch=2, lanes=1))
BOX = (4, 4, 12, 12)


class Builds:
    def __init__(self, patch, driver, folder):
        self.patch, self.driver, self.folder = patch, driver, folder
        self.made = []  # whether each is exact
        self.apart = 0  # how many of them a builder's process made
        self.emulate()
        patch.setattr(builder_process, "running", self._in_this_process)

    def emulate(self, *spoil):
        emulate_builds(self.patch, self.driver, *spoil)
        build = plans.build_plan
        self.patch.setattr(
            plans, "build_plan", lambda *given: self.made.append(bool(given[4])) or build(*given)
        )

    def start(self):
        return closing(next(open_lanes(BLOBS.manifest, self.folder, in_a_hurry=True)))

    @contextmanager
    def _in_this_process(self, order):
        """Another process would not see the emulator."""
        yield
        with suppress(BoxwrightError):
            engine_builder.fulfil(msgspec.json.decode(msgspec.json.encode(order), type=type(order)))
            self.apart += len(order.steps)


@pytest.fixture
def builds(tmp_path):
    BLOBS.save(tmp_path)
    with emulated_gpu() as driver, pytest.MonkeyPatch.context() as patch:
        yield Builds(patch, driver, tmp_path)


def assert_answers(workspace):
    for height in (16, 32):
        (found,) = Pipeline(workspace).detect([blob_picture(height, 32, (BOX, (204, 0, 0)))])
        np.testing.assert_allclose(found.boxes, [BOX])


def test_a_first_start_serves_before_the_exact_engines_are_made_and_the_next_has_them(builds):
    with builds.start() as workspace:
        assert builds.made == [False, False]
        assert_answers(workspace)
        general = workspace.in_shape.network
        assert workspace.prepare_refit()
        workspace.refit()
        assert (builds.made[2:], builds.apart) == ([True, True], 2)
        assert workspace.in_shape.network is not general and not workspace.prepare_refit()
        assert_answers(workspace)
    with builds.start() as workspace:
        assert not workspace.prepare_refit() and len(builds.made) == 4


def test_an_exact_engine_that_fails_its_check_is_never_served(builds):
    with builds.start() as workspace:
        builds.emulate(lambda name, values: values / 2)
        with pytest.raises(BoxwrightError, match="could not be made"):
            workspace.prepare_refit()
        assert_answers(workspace)


def test_exact_engines_are_not_made_for_a_gpu_that_lacks_room_for_them(builds):
    builds.patch.setattr(provision, "_COPIES_SHARE", 1e-9)
    with builds.start() as workspace:
        assert not workspace.prepare_refit() and builds.made == [False, False]


def test_tensorrt_rtx_makes_a_small_networks_exact_engines_at_once_and_side_by_side(builds):
    builds.patch.setattr(provision, "tensorrt_api", MagicMock())
    builds.patch.setattr(provision, "cores", lambda: 2)
    with builds.start() as workspace:
        assert (builds.made, builds.apart, workspace.prepare_refit()) == ([True, True], 1, False)


@pytest.mark.parametrize(
    ("name", "ranges"),
    [("tensorrt", [(1, 1), (2, 4), (5, 16)]), ("tensorrt_rtx", [(size, size) for size in (1, 2, 4, 8, 16)])],
)
def test_the_profiles_of_an_exact_engine(name, ranges, monkeypatch):
    monkeypatch.setattr(tensorrt_api, "load_tensorrt", lambda: MagicMock(__name__=name))
    manifest, builder, network = blob_detector().manifest, MagicMock(), MagicMock(num_inputs=1)
    network.get_input().shape = (-1, 3)
    exact = plans.exact_batches(manifest, manifest.steps[0])
    plans._add_profiles(builder, network, MagicMock(), 16, manifest.builder, exact)
    given = [call.args[1:] for call in builder.create_optimization_profile().set_shape.call_args_list]
    assert given == [((low, 3), (high, 3), (high, 3)) for low, high in ranges]


def test_a_builders_process_reads_its_order_and_says_why_it_fails(no_gpu, tmp_path, capfd):
    order = builder_process.EngineOrder(BLOBS.manifest, str(tmp_path), list(BLOBS.manifest.shape_steps), 0)
    with builder_process.running(order):
        pass
    assert "boxwright: no NVIDIA GPU" in capfd.readouterr().err


@pytest.mark.gpu
def test_a_builders_process_makes_the_exact_engines_of_a_model_that_is_being_served(tmp_path, monkeypatch):
    monkeypatch.setattr(provision, "_SMALL_GRAPH_BYTES", 0)
    BLOBS.save(tmp_path)
    with closing(next(open_lanes(BLOBS.manifest, tmp_path, in_a_hurry=True))) as workspace:
        assert_answers(workspace)
        assert workspace.prepare_refit()
        workspace.refit()
        assert_answers(workspace)
