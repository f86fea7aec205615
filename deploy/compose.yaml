# A leader, a standby and four workers, with their PostgreSQL and Redis. The bucket is yours.
# NOT RUN: this file has only been checked with `docker compose config`.
# docs/cluster.md shows the config.yaml and the variables that go with it.

name: dejarun

x-dejarun: &dejarun
  image: ${DEJARUN_IMAGE:?name an image that holds dejarun[cluster] and your agent's packages}
  init: true
  restart: unless-stopped
  stop_grace_period: 90s
  user: ${DEJARUN_USER:-1000}

x-addresses: &addresses
  DATABASE_URL: postgresql://dejarun:${POSTGRES_PASSWORD:?}@postgres/dejarun
  BROKER_URL: redis://:${REDIS_PASSWORD:?}@redis:6379/0

services:
  daemon:
    <<: *dejarun
    command: [serve]
    deploy: {replicas: 2}
    depends_on:
      postgres: {condition: service_healthy}
    env_file: ["${DEPLOYMENT:?}/daemon.env"]
    environment:
      <<: *addresses
      DEJARUN_SPOOL: /srv/dejarun/.dejarun/spool  # trial traces outlive the container here
    ports: ["127.0.0.1:8470-8471:8470"]
    volumes: ["${DEPLOYMENT:?}:/srv/dejarun"]

  worker:
    <<: *dejarun
    command: [worker, --slots, "4"]
    deploy: {replicas: 4}
    depends_on: [redis]
    env_file: ["${DEPLOYMENT:?}/worker.env"]
    environment:
      <<: *addresses
      DATABASE_URL: postgresql://unused  # config.yaml names it, but a worker never connects
    healthcheck: {disable: true}  # the image's is for the daemon
    volumes:
      - "${DEPLOYMENT:?}:/srv/dejarun:ro"
      - /dev/null:/srv/dejarun/daemon.env:ro  # or the agent could read the daemon's secrets

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: dejarun
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, dejarun]
      interval: 5s
    volumes: ["history:/var/lib/postgresql/data"]

  redis:
    image: redis:7
    restart: unless-stopped
    # It holds nothing that a job cannot send again, so it writes nothing to disk.
    command: [redis-server, --save, "", --appendonly, "no", --requirepass, "${REDIS_PASSWORD:?}"]

volumes:
  history:
