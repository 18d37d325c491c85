# nginx, two routers and two replicas, with Prometheus and Grafana. From the clone's root:
#   export TIDEMILL_API_KEY=... GRAFANA_PASSWORD=...
#   docker compose -f deploy/compose.yaml up --build

name: tidemill

x-replica: &replica
  build:
    context: ..
    dockerfile: deploy/docker/cpu.Dockerfile
  command: [--config, /etc/tidemill/tidemill.toml]
  environment:
    TIDEMILL_API_KEY: ${TIDEMILL_API_KEY:?set it to the key that clients will send}
  volumes:
    - ./examples/replica.toml:/etc/tidemill/tidemill.toml:ro
    - models:/data
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  stop_grace_period: 35s
  restart: unless-stopped

x-router: &router
  <<: *replica
  environment:
    TIDEMILL_API_KEY: ${TIDEMILL_API_KEY}
    REPLICA_KEY: ${TIDEMILL_API_KEY}
  volumes:
    - ./examples/router.compose.toml:/etc/tidemill/tidemill.toml:ro
  depends_on:
    replica-1: {condition: service_healthy}
    replica-2: {condition: service_healthy}

services:
  replica-1: *replica
  replica-2: *replica
  router-1: *router
  router-2: *router

  nginx:
    image: nginx:1.28-alpine
    ports: ["127.0.0.1:8080:8080"]
    volumes:
      - ./nginx/tidemill.conf:/etc/nginx/conf.d/default.conf:ro
      - ./nginx/compose:/etc/nginx/tidemill:ro
    depends_on:
      router-1: {condition: service_healthy}
      router-2: {condition: service_healthy}
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v2.53.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - ./prometheus/targets.compose.yml:/etc/prometheus/targets.yml:ro
      - ./prometheus/routers.compose.yml:/etc/prometheus/routers.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.6.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a password for the user admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/tidemill.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/tidemill.yml:ro
      - ./grafana/tidemill.json:/etc/grafana/dashboards/tidemill.json:ro
    restart: unless-stopped

volumes:
  models:
  metrics:
