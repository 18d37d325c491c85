# Needs the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: tidemill
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tidemill}
  endpoints:
    - {port: http, path: /metrics, interval: 15s}
