# docker compose up                                     the CartPole example, on port 8000
# docker compose --profile gpu up gpu                   the same on an NVIDIA GPU, on port 8001
# EXPERIMENT=~/ray_results/PPO docker compose --profile watch up watch watched
#                                                       a training run's checkpoints, on port 8002
name: rlexport

x-container: &container
  build:
    context: .
    target: cpu
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 40s
  environment:
    # With no value here, it is passed on only where the shell has it.
    RLEXPORT_API_KEY:
    # Keeps out pages that point their own name at this address.
    RLEXPORT_ALLOW_HOST: ${RLEXPORT_ALLOW_HOST:-localhost,server,gpu,watched}

services:
  server: &example
    <<: *container
    # `serve` converts a checkpoint before it serves it.
    command: [serve, /checkpoints/cartpole]
    volumes: ["./examples/cartpole-checkpoint:/checkpoints/cartpole:ro"]
    ports: ["127.0.0.1:8000:8000"]

  gpu:
    <<: *example
    profiles: [gpu]
    build:
      context: .
      target: gpu
    ports: ["127.0.0.1:8001:8000"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  watch:
    <<: *container
    profiles: [watch]
    command: [watch, /experiment, -o, /models]
    volumes:
      - type: bind
        source: ${EXPERIMENT:-./experiment}
        target: /experiment
        read_only: true
        bind:
          create_host_path: false
      - models:/models
    network_mode: none
    healthcheck:
      disable: true

  watched:
    <<: *container
    profiles: [watch]
    command: [serve, /models]
    volumes: ["models:/models:ro"]
    ports: ["127.0.0.1:8002:8000"]

volumes:
  models:
