# From the repository's root: docker build -f docker/watch.Dockerfile -t boxwright:watch .
# `watch` is a client of the server, so it needs no Triton and no GPU.
FROM python:3.12-slim-bookworm

RUN --mount=target=/source \
    python3 -m pip install --no-cache-dir --constraint /source/requirements/dev.txt '/source[watch]'

RUN useradd --uid 1000 boxwright
RUN install -d -m 700 -o 1000 -g 1000 /cameras /state

USER 1000:1000
ENV BOXWRIGHT_STATE=/state/watch
EXPOSE 8080
# It does not ask the server, since `watch` outlasts the server's restarts.
HEALTHCHECK --interval=30s --timeout=20s --start-period=1m \
    CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["boxwright"]
CMD ["watch", "/cameras/cameras.yaml", "--host", "0.0.0.0"]
