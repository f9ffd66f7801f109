import dataclasses
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from boxwright.pipeline.detection import open_pipeline


@pytest.fixture
def pipeline_of(device, tmp_path_factory):
    """Opens a prepared model in this process. Batches are small: each size takes a GPU seconds to load."""
    with ExitStack() as stack:

        def open_(prepared, max_batch=2, **serving):
            settings = replace(prepared.manifest.serving, device=device, max_batch=max_batch, **serving)
            folder = tmp_path_factory.mktemp("model")
            dataclasses.replace(prepared, manifest=replace(prepared.manifest, serving=settings)).save(folder)
            return stack.enter_context(open_pipeline(folder))

        yield open_
