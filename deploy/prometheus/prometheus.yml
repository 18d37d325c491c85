global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The replicas set open_metrics. Without it, add authorization: {credentials_file: FILE}.
  - job_name: tidemill
    file_sd_configs:
      - files: [targets.yml]
  - job_name: tidemill-routers
    file_sd_configs:
      - files: [routers.yml]
    # A router's other series would count the replicas' work a second time.
    metric_relabel_configs:
      - source_labels: [__name__]
        regex: tidemill_(continuations_total|failovers_total|breaker_open|stream.*)
        action: keep
