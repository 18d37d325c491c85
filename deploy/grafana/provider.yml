apiVersion: 1
providers:
  - name: tidemill
    type: file
    options: {path: /etc/grafana/dashboards}
