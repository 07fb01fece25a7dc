# `docker compose up --scale rollout=3` runs the demo on three rollout nodes. See docs/cluster.md.
name: kleash

x-image: &image
  image: kleash # built by head alone
  pull_policy: never
  init: true

x-node: &node
  <<: *image
  shm_size: 4gb # Ray's object store; docs/cluster.md says how much it must hold
  # For the sandbox of docs/code.md:
  # security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
  environment:
    RAY_AUTH_TOKEN_PATH: /secrets/ray-token
    RAY_USAGE_STATS_ENABLED: "0"
    RAY_USAGE_STATS_REPORT_URL: disabled
    RAY_free_objects_period_milliseconds: "0"
    HF_HOME: /models
  volumes:
    - secrets:/secrets:ro
    - models:/models

x-health: &health
  interval: 10s
  timeout: 15s
  retries: 6
  start_period: 30s

services:
  head:
    <<: *node
    build: .
    volumes:
      - secrets:/secrets
    command:
      - sh
      - -ec
      - |
        umask 077
        test -s "$$RAY_AUTH_TOKEN_PATH" || python -c 'import secrets; print(secrets.token_hex(32))' > "$$RAY_AUTH_TOKEN_PATH"
        exec ray start --head --block --port=6379 --num-cpus=0 --include-dashboard=false --node-ip-address="$$(hostname -i)"
    healthcheck:
      <<: *health
      test: [CMD, ray, health-check, "--address=head:6379"]

  rollout:
    <<: *node
    command: [ray, start, --block, "--address=head:6379"]
    restart: on-failure
    depends_on:
      head: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, sh, -c, "grep -qsx raylet /proc/[0-9]*/comm"]

  # The driver must run on a node of the cluster. This one offers no CPUs, so actors go to the rollout nodes.
  trainer:
    <<: *node
    volumes:
      - secrets:/secrets:ro
      - models:/models
      - runs:/runs
    entrypoint:
      - sh
      - -ec
      - |
        ray start --address=head:6379 --num-cpus=0
        RAY_ADDRESS=head:6379 exec kleash "$$@"
      - trainer
    command: [demo, rollout.workers=auto, rollout.shard_size=32]
    stop_grace_period: 5m # SIGTERM finishes the iteration and saves
    depends_on:
      rollout: {condition: service_healthy}

  tensorboard:
    <<: *image
    command: [tensorboard, --logdir=runs, --host=0.0.0.0, --port=6006]
    volumes:
      - runs:/runs:ro
    ports:
      - "127.0.0.1:6006:6006"
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:6006')"]

volumes:
  models:
  runs:
  secrets:
