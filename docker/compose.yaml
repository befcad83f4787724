# A team's stack, with two example sites. docs/sites.md explains it.
#
#   docker/make-env
#   docker compose -f docker/compose.yaml up --build --detach
#   docker compose -f docker/compose.yaml run --rm coordinator run /example/pipeline.yaml
name: fedml-ops

x-app: &app
  image: fedml-ops:0.4.0
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?run docker/make-env}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run docker/make-env}

x-health: &health {interval: 10s, timeout: 30s, retries: 6, start_period: 120s}

x-site: &site
  <<: *app
  restart: unless-stopped
  networks: [sites]
  depends_on: {link: {condition: service_healthy}}
  # An example site makes up its records. A real one mounts its file and runs `site` alone.
  entrypoint: [sh, -ec, 'python /example/notes.py "/work/$$0.csv"; exec fedml-ops site "/example/$$0.yaml"']

services:
  postgres:
    image: postgres:15.14-bookworm
    restart: unless-stopped
    networks: [store]
    ports: ["127.0.0.1:5432:5432"]
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run docker/make-env}
      MLFLOW_DB_PASSWORD: ${MLFLOW_DB_PASSWORD:?run docker/make-env}
      OPTUNA_DB_PASSWORD: ${OPTUNA_DB_PASSWORD:?run docker/make-env}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck: {<<: *health, test: [CMD, pg_isready, --host, 127.0.0.1]}

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    networks: [store]
    # SeaweedFS's other ports have no login, so S3 alone listens outside the container.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
      -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0
    environment: *s3-keys
    volumes: ["s3:/data"]
    healthcheck: {<<: *health, test: [CMD, wget, -qO-, "http://127.0.0.1:8333/healthz"]}

  bucket:
    <<: *app
    networks: [store]
    depends_on: {s3: {condition: service_healthy}, keys: {condition: service_completed_successfully}}
    environment: {<<: *s3-keys, AWS_ENDPOINT_URL_S3: "http://s3:8333"}
    entrypoint:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "mlflow" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="mlflow")

  mlflow:
    <<: *app
    restart: unless-stopped
    networks: [store]
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}
    entrypoint: [mlflow]
    command: >-
      server --host 0.0.0.0 --port 5000 --workers 2 --artifacts-destination s3://mlflow
      --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000 --app-name basic-auth
    volumes: ["mlflow-logins:/work"]
    environment:
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_ADMIN_PASSWORD:?run docker/make-env}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?run docker/make-env}
      <<: *s3-keys
      MLFLOW_S3_ENDPOINT_URL: http://s3:8333
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://mlflow:${MLFLOW_DB_PASSWORD:?run docker/make-env}@postgres/mlflow
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]

  keys:
    <<: *app
    build: {context: .., dockerfile: docker/Dockerfile}
    network_mode: none
    entrypoint: [sh, -c, "test -e /keys/link/token || fedml-ops credentials /keys --site ward --site icu --host link"]
    volumes:
      - link-keys:/keys/link
      - coordinator-keys:/keys/coordinator
      - ward-keys:/keys/sites/ward
      - icu-keys:/keys/sites/icu

  link:
    <<: *app
    restart: unless-stopped
    networks: [sites, control]
    ports: ["127.0.0.1:9092:9092"]
    depends_on: {keys: {condition: service_completed_successfully}}
    command: link /keys/link --listen 0.0.0.0:9092 --control 0.0.0.0:9093
    volumes: ["link-keys:/keys/link:ro"]
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - |
          import ssl, urllib.request
          trusted = ssl.create_default_context(cafile="/keys/link/ca.crt")
          urllib.request.urlopen("https://localhost:9092/health", context=trusted)

  ward:
    <<: *site
    command: [ward]
    volumes: ["ward-keys:/keys/sites/ward:ro", "ward-ledger:/state"]
    healthcheck: {<<: *health, interval: 10m, test: [CMD, fedml-ops, doctor, /example/ward.yaml]}

  icu:
    <<: *site
    command: [icu]
    volumes: ["icu-keys:/keys/sites/icu:ro", "icu-ledger:/state"]
    healthcheck: {<<: *health, interval: 10m, test: [CMD, fedml-ops, doctor, /example/icu.yaml]}

  coordinator:
    <<: *app
    profiles: [coordinator]
    networks: [store, control]
    depends_on: {mlflow: {condition: service_healthy}, link: {condition: service_healthy}}
    environment:
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_TRACKING_USERNAME: admin
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_ADMIN_PASSWORD:?run docker/make-env}
      FEDML_OPS_STUDY_URL: postgresql://optuna:${OPTUNA_DB_PASSWORD:?run docker/make-env}@postgres/optuna
    volumes: ["coordinator-keys:/keys/coordinator:ro", "coordinator-state:/state", "coordinator-work:/work"]

networks: {store: {}, control: {}, sites: {}}

volumes:
  postgres: {}
  s3: {}
  mlflow-logins: {}
  link-keys: {}
  coordinator-keys: {}
  coordinator-state: {}
  coordinator-work: {}
  ward-keys: {}
  ward-ledger: {}
  icu-keys: {}
  icu-ledger: {}
