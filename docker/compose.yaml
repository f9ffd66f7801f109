# docker compose -f docker/compose.yaml up --build gpu    (or cpu, or jetson; add watch for cameras)
# BOXWRIGHT_REPO is the model repository's absolute path. BOXWRIGHT_HOST is the address that ports are published on.
name: boxwright

x-confined: &confined
  init: true
  restart: unless-stopped
  # Longer than the server's drain.
  stop_grace_period: 45s
  read_only: true
  tmpfs:
    - /tmp:exec,mode=1777
  cap_drop: [ALL]

x-server: &server
  <<: *confined
  # Triton passes every tensor to its Python workers through /dev/shm, and Docker's 64 MB holds two 4K frames.
  shm_size: 20gb
  networks:
    default: { aliases: [server] }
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

  watch:
    <<: *confined
    profiles: [watch]
    image: boxwright:watch
    build: { context: .., dockerfile: docker/watch.Dockerfile }
    environment:
      BOXWRIGHT_URL: server:8001
    # BOXWRIGHT_API_KEY, TZ, and any ${VARIABLE} that the file of cameras uses. `raw` keeps a $ in a password.
    env_file:
      - { path: watch.env, required: false, format: raw }
    # An address of its own, so that opening the page does not open the server, which has no key.
    ports:
      - "${BOXWRIGHT_WATCH_HOST:-127.0.0.1}:8080:8080"
    volumes:
      # A folder, because an edit replaces cameras.yaml by renaming.
      - ${BOXWRIGHT_CAMERAS:-cameras}:/cameras
      - state:/state

volumes:
  engines:
  cameras:
  state:
