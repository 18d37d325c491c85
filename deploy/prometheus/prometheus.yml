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
