# From the repository's root: docker build -f docker/gpu.Dockerfile -t boxwright:gpu .
# 26.07 has Triton 2.71, Python 3.12, CUDA 13.3 and TensorRT 11.1.0.106.
FROM nvcr.io/nvidia/tritonserver:26.07-py3

# pip cannot replace the packages that the distribution installed. The base has virtualenv, but no venv.
RUN python3 -m virtualenv /opt/boxwright
ENV PATH=/opt/boxwright/bin:$PATH

# The base has TensorRT's libraries but not its Python API, which must be of the same version.
RUN python3 -m pip install --no-cache-dir --no-deps \
    tensorrt-cu13==11.1.0.106 tensorrt-cu13-bindings==11.1.0.106

RUN --mount=target=/source \
    python3 -m pip install --no-cache-dir --constraint /source/requirements/dev.txt '/source[backend,cuda]'

RUN boxwright install-backend /opt/tritonserver/backends
RUN install -d -o 1000 -g 1000 /models /cache

USER 1000:1000
# ONNX Runtime would otherwise report to Microsoft.
ENV ORT_DISABLE_TELEMETRY=1
# Video brings NVDEC's library into the container.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
ENV BOXWRIGHT_CACHE_DIR=/cache
EXPOSE 8000 8001 8002
# A first start builds the engines.
HEALTHCHECK --interval=30s --timeout=20s --start-period=20m CMD ["boxwright", "probe", "--repo", "/models"]
ENTRYPOINT ["boxwright"]
CMD ["serve", "--repo", "/models", "--host", "0.0.0.0"]
