# From the repository's root: docker build -f docker/gpu.Dockerfile -t boxwright:gpu .
# 25.06 has Ubuntu 24.04, Python 3.12, NumPy 1, CUDA 12.9 and TensorRT 10.11.0.33.
FROM nvcr.io/nvidia/tritonserver:25.06-py3

# The base has TensorRT's libraries but not its Python API, which must be of the same version.
RUN python3 -m pip install --no-cache-dir --no-deps \
    tensorrt-cu12==10.11.0.33 tensorrt-cu12-bindings==10.11.0.33

# The lock gives the tested versions, except of CUDA's packages: there it has CUDA 13.
RUN --mount=target=/source --mount=type=tmpfs,target=/scratch \
    grep -vE '^(cuda|nvidia)-' /source/requirements/dev.txt > /scratch/versions.txt \
    && python3 -m pip install --no-cache-dir --constraint /scratch/versions.txt '/source[backend,cuda12]'

RUN boxwright install-backend /opt/tritonserver/backends
RUN install -d -o 1000 -g 1000 /models /cache

USER 1000:1000
# ONNX Runtime would otherwise report to Microsoft.
ENV ORT_DISABLE_TELEMETRY=1
ENV BOXWRIGHT_CACHE_DIR=/cache
EXPOSE 8000 8001 8002
# A first start builds the engines.
HEALTHCHECK --interval=30s --timeout=20s --start-period=20m CMD ["boxwright", "probe", "--repo", "/models"]
ENTRYPOINT ["boxwright"]
CMD ["serve", "--repo", "/models", "--host", "0.0.0.0"]
