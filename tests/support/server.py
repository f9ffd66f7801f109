"""Real Triton servers for tests, and calls to them with the stock `tritonclient`."""

import dataclasses
from contextlib import contextmanager

import numpy as np
import tritonclient.grpc
from msgspec.structs import replace

from boxwright_tools.repository import publish
from boxwright_tools.server.supervisor import running_server
from tests.support.waiting import wait_until


def with_serving(prepared, **changes):
    """The same model with some `Serving` fields changed: `with_serving(model, layout="fused")`."""
    manifest = prepared.manifest
    return dataclasses.replace(
        prepared, manifest=replace(manifest, serving=replace(manifest.serving, **changes))
    )


@contextmanager
def serving(repo, models, drain=False, **options):
    """Publish `{name: Prepared}` into `repo`, and serve it. The options are those of `running_server`."""
    for name, prepared in models.items():
        publish(repo, name, prepared)
    with running_server(repo, drain=drain, **options) as server:
        yield server


def picture_input(pictures, protocol=tritonclient.grpc):
    """One request's input, from a list of encoded files or of RGB arrays of one size."""
    if isinstance(pictures[0], bytes):
        name, datatype, data = "image", "BYTES", np.array(pictures, dtype=object)[:, None]
    else:
        name, datatype, data = "frame", "UINT8", np.stack(pictures)
    tensor = protocol.InferInput(name, list(data.shape), datatype)
    tensor.set_data_from_numpy(data)
    return tensor


def arrays(result):
    """Every output of a gRPC or HTTP result, by name."""
    response = result.get_response()
    names = (
        [o["name"] for o in response["outputs"]]
        if isinstance(response, dict)
        else [o.name for o in response.outputs]
    )
    return {name: result.as_numpy(name) for name in names}


def infer(server, name, pictures, outputs=None, **parameters):
    """Send one gRPC request, and return its outputs by name."""
    wanted = outputs and [tritonclient.grpc.InferRequestedOutput(output) for output in outputs]
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
        inputs = [picture_input(pictures)]
        return arrays(client.infer(name, inputs, outputs=wanted, parameters=parameters, client_timeout=120))


def statistics(server, name, at_least=0):
    """A model's statistics, once they hold that many inferences: Triton counts a batch after answering it."""
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:

        def read():
            (found,) = client.get_inference_statistics(name).model_stats
            return found

        wait_until(lambda: read().inference_count >= at_least)
        return read()
