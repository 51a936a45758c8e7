# The whole service on one host, from one image. See docs/how-to/deploy.md.
name: evalplane

x-container: &container
  image: evalplane:0.1.0
  pull_policy: never
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  networks: [private]

x-ray-token: &ray-token
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?see docs/how-to/deploy.md}

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 24

services:
  postgres:
    <<: *container
    build: {context: .., dockerfile: deploy/Containerfile}
    command: [sh, /etc/evalplane/postgres.sh]
    environment:
      OWNER_PASSWORD: ${OWNER_PASSWORD:?see docs/how-to/deploy.md}
      SERVICE_PASSWORD: ${SERVICE_PASSWORD:?see docs/how-to/deploy.md}
    volumes: ["database:/var/lib/evalplane", "./postgres.sh:/etc/evalplane/postgres.sh:ro,z"]
    shm_size: 256m
    stop_signal: SIGINT
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host=127.0.0.1, --username=service]

  minio:
    <<: *container
    command: [minio, server, --quiet, --certs-dir=/tmp/certs, /var/lib/evalplane/objects]
    environment:
      MINIO_ROOT_USER: evalplane
      MINIO_ROOT_PASSWORD: ${S3_PASSWORD:?see docs/how-to/deploy.md}
      MINIO_UPDATE: "off"
      MINIO_BROWSER: "off"
    volumes: ["objects:/var/lib/evalplane"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9000/minio/health/cluster')"]

  migrate:
    <<: *container
    restart: "no"
    command: [evalplane, migrate, --grant, service]
    environment:
      EVALPLANE_DATABASE_URL: postgresql://owner:${OWNER_PASSWORD}@postgres/evalplane
    depends_on:
      postgres: {condition: service_healthy}

  ray-head:
    <<: *container
    command:  # Without its address, Ray looks for one by the route to a public host.
      - sh
      - -c
      - >-
        exec ray start --block --head --node-ip-address="$$(hostname -i)" --num-cpus=0 --include-dashboard=false
        --object-store-memory=100000000
    environment: *ray-token
    shm_size: 256m
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import socket; socket.create_connection(('ray-head', 10001))"]

  ray-worker:
    <<: *container
    command: [ray, start, --block, "--address=ray-head:6379", --object-store-memory=100000000]
    environment: *ray-token
    env_file: [{path: models.env, required: false}]
    # Boxes are made of user namespaces and a fresh /proc, which the default profiles forbid.
    security_opt: ["no-new-privileges:true", seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
    shm_size: 256m
    networks: [private, outside]
    depends_on:
      ray-head: {condition: service_healthy}

  api:
    <<: *container
    command:
      [evalplane, serve, --host=0.0.0.0, "--ray-address=ray://ray-head:10001", --config=/etc/evalplane/server.toml]
    environment:
      <<: *ray-token
      EVALPLANE_DATABASE_URL: postgresql://service:${SERVICE_PASSWORD}@postgres/evalplane
      EVALPLANE_S3_ENDPOINT: http://minio:9000
      EVALPLANE_S3_ACCESS_KEY: evalplane
      EVALPLANE_S3_SECRET_KEY: ${S3_PASSWORD}
      TMPDIR: /var/lib/evalplane  # Uploads pass through it, and may be too large for memory.
    volumes:
      - /var/lib/evalplane
      - /opt/evalplane/cache/files
      - /opt/evalplane/cache/fingerprints
      - /opt/evalplane/cache/indexes
      - ./kubernetes/server.toml:/etc/evalplane/server.toml:ro,z
    ports: ["127.0.0.1:8740:8740"]
    networks: [private, outside]
    stop_grace_period: 30s
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8740/readyz')"]
    depends_on:
      migrate: {condition: service_completed_successfully}
      minio: {condition: service_healthy}
      ray-head: {condition: service_healthy}

networks:
  private: {internal: true}
  outside: {}

volumes:
  database: {}
  objects: {}
