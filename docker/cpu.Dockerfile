# From the repository's root: docker build -f docker/cpu.Dockerfile -t boxwright:cpu .
# Triton comes from NVIDIA's wheel, which needs NumPy 1 and so Python 3.12 at most.
FROM python:3.12-slim-bookworm

# `serve` compiles a small library for Triton.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*

RUN --mount=target=/source \
    python3 -m pip install --no-cache-dir --constraint /source/requirements/dev.txt '/source[server]'

RUN useradd --uid 1000 boxwright
RUN install -d -o 1000 -g 1000 /models /cache

USER 1000:1000
# ONNX Runtime would otherwise report to Microsoft.
ENV ORT_DISABLE_TELEMETRY=1
ENV BOXWRIGHT_CACHE_DIR=/cache
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=30s --timeout=20s --start-period=2m CMD ["boxwright", "probe", "--repo", "/models"]
ENTRYPOINT ["boxwright"]
CMD ["serve", "--repo", "/models", "--host", "0.0.0.0"]
