groups:
  - name: tidemill
    rules:
      - alert: TidemillReplicaDown
        expr: up{job="tidemill"} == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: A replica does not answer scrapes.}

      - alert: TidemillNothingReady
        expr: max by (model_name) (tidemill_backend_ready) == 0 or absent(tidemill_backend_ready)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No replica can serve a model.}

      - alert: TidemillBackendNotReady
        expr: tidemill_backend_ready == 0 or tidemill_breaker_open == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: A backend has failed or is still loading; see its /health.}

      - alert: TidemillServerErrors
        expr: |
          sum(rate(tidemill_http_responses_total{status=~"5..", status!="503"}[5m]))
            / sum(rate(tidemill_http_responses_total{route!~"/health.*|/metrics"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 1% of requests fail.}

      - alert: TidemillStepsFailing
        expr: increase(tidemill_failed_steps_total[10m]) > 0
        labels: {severity: critical}
        annotations: {summary: A model step raised an error; see the log.}

      - alert: TidemillRefusingRequests
        expr: |
          sum(rate(tidemill_http_responses_total{status="429"}[5m]))
            / sum(rate(tidemill_http_responses_total{route!~"/health.*|/metrics"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: Over 5% of requests meet a full queue or a key's limit.}

      - alert: TidemillSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (model_name, le)
            (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations: {summary: One request in 20 waits over 10 s for its first token.}

      - alert: TidemillKvCacheTooSmall
        expr: rate(vllm:num_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Sequences are preempted and recomputed; raise kv_cache_memory.}

      - alert: TidemillCpuFallback
        expr: tidemill_cpu_fallback == 1
        labels: {severity: critical}
        annotations: {summary: The CPU is standing in for a GPU.}

      - alert: TidemillStreamsNotStored
        expr: tidemill_stream_persistence == 0
        labels: {severity: warning}
        annotations: {summary: Resumable streams will not survive a restart.}
