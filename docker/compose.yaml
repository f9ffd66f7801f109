# docker compose -f docker/compose.yaml up --build gpu    (or cpu, or jetson)
# BOXWRIGHT_REPO is the model repository's absolute path. BOXWRIGHT_HOST is the address that ports are published on.
name: boxwright

x-server: &server
  init: true
  restart: unless-stopped
  # Triton passes every tensor to its Python workers through /dev/shm, and Docker's 64 MB holds two 4K frames.
  shm_size: 20gb
  # Longer than the server's drain.
  stop_grace_period: 45s
  read_only: true
  tmpfs:
    - /tmp:exec,mode=1777
  cap_drop: [ALL]
  ports:
    - "${BOXWRIGHT_HOST:-127.0.0.1}:8000:8000" # HTTP
    - "${BOXWRIGHT_HOST:-127.0.0.1}:8001:8001" # gRPC
    - "${BOXWRIGHT_HOST:-127.0.0.1}:8002:8002" # metrics
  volumes:
    - type: bind
      source: ${BOXWRIGHT_REPO:-../model_repository}
      target: /models
      read_only: true
    - engines:/cache

services:
  gpu:
    <<: *server
    profiles: [gpu]
    image: boxwright:gpu
    build: { context: .., dockerfile: docker/gpu.Dockerfile }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  cpu:
    <<: *server
    profiles: [cpu]
    image: boxwright:cpu
    build: { context: .., dockerfile: docker/cpu.Dockerfile }

  jetson:
    <<: *server
    profiles: [jetson]
    image: boxwright:jetson
    build:
      context: ..
      dockerfile: docker/jetson.Dockerfile
      args: { RENDER_GID: "${RENDER_GID:-104}" } # the number of the board's render group
    runtime: nvidia
    shm_size: 512mb

volumes:
  engines:
