"""TensorRT's engines and execution contexts, played by ONNX Runtime on the emulated GPU's memory."""

import ctypes
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx

from boxwright.cpu.network import open_session

TENSORRT = SimpleNamespace(
    __name__="tensorrt",
    __version__="10.0 (emulated)",
    TensorIOMode=SimpleNamespace(INPUT="input"),
    ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED=None),
    IOutputAllocator=object,
    nptype=np.dtype,
)


class OnnxEngine:
    num_optimization_profiles = 1
    device_memory_size_v2 = 0

    def __init__(self, driver, graph, max_batch, spoil=lambda name, values: values):
        """`spoil` changes each output, as a wrong engine would."""
        self.driver, self.spoil = driver, spoil
        self.session = open_session(graph)
        self.inputs = [port.name for port in self.session.get_inputs()]
        self.outputs = [port.name for port in self.session.get_outputs()]
        self._ports = {port.name: port for port in (*self.session.get_inputs(), *self.session.get_outputs())}
        self._max_batch = max_batch
        self.num_io_tensors = len(self._ports)

    def get_tensor_name(self, index):
        return list(self._ports)[index]

    def get_tensor_mode(self, name):
        return "input" if name in self.inputs else "output"

    def get_tensor_dtype(self, name):
        element = self._ports[name].type.removeprefix("tensor(").removesuffix(")")
        return onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(element.upper()))

    def get_tensor_shape(self, name):
        return tuple(side if isinstance(side, int) else -1 for side in self._ports[name].shape)

    def get_tensor_profile_shape(self, name, profile):
        batch, *sides = self.get_tensor_shape(name)
        batches = (1, self._max_batch, self._max_batch) if batch == -1 else (batch,) * 3
        return [(each, *sides) for each in batches]

    def is_shape_inference_io(self, name):
        return False

    def create_execution_context(self, strategy):
        return _Context(self)


class _Context:
    def __init__(self, engine):
        self._engine = engine
        self._shapes, self._addresses = {}, {}

    def set_input_shape(self, name, shape):
        smallest, _, largest = self._engine.get_tensor_profile_shape(name, 0)
        self._shapes = {each: self._shapes[each] for each in self._engine.inputs if each in self._shapes}
        self._shapes[name] = shape
        return smallest[0] <= shape[0] <= largest[0] and shape[1:] == largest[1:]

    def infer_shapes(self):
        return []

    def get_tensor_shape(self, name):
        if name not in self._shapes:
            engine = self._engine
            zeros = {
                each: np.zeros(self._shapes[each], engine.get_tensor_dtype(each)) for each in engine.inputs
            }
            self._shapes.update(
                zip(engine.outputs, map(np.shape, engine.session.run(None, zeros)), strict=True)
            )
        return self._shapes[name]

    def set_tensor_address(self, name, address):
        self._addresses[name] = address

    def update_device_memory_size_for_shapes(self):
        return 0

    def set_device_memory(self, address, nbytes):
        self._engine.driver.memory.require(address, nbytes)

    def execute_async_v3(self, stream):
        arrays = {name: self._array_at(address, name) for name, address in self._addresses.items()}
        self._engine.driver.enqueue(stream, partial(self._run, arrays))
        return True

    def _array_at(self, address, name):
        shape, dtype = self.get_tensor_shape(name), self._engine.get_tensor_dtype(name)
        nbytes = int(np.prod(shape)) * dtype.itemsize
        self._engine.driver.memory.require(address, nbytes)
        return np.ndarray(shape, dtype, (ctypes.c_char * nbytes).from_address(address))

    def _run(self, arrays):
        engine = self._engine
        results = engine.session.run(None, {name: arrays[name] for name in engine.inputs})
        for name, values in zip(engine.outputs, results, strict=True):
            arrays[name][...] = engine.spoil(name, values.reshape(arrays[name].shape))
