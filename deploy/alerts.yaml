# Prometheus rules for one Headrace cluster. The limits on latency suit a chat service: set your own.
groups:
  - name: headrace
    rules:
      - alert: HeadraceDown
        expr: absent(headrace:router_queued_streams)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Headrace gives no metrics.
          description: The scraped gateway or the router does not answer, or the scrape's API key is wrong.

      # A model that sleeps, or has scaled to zero and has nothing waiting, is left out.
      - alert: HeadraceModelHasNoReplica
        expr: |
          headrace:model_replicas == 0
            and headrace:model_asleep == 0
            and (
              headrace:model_min_replicas > 0
              or headrace:model_queued_streams > 0
            )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} has no replica."
          description: "`serve status` and the replicas' logs say why none starts."

      - alert: HeadraceReplicaStalled
        expr: vllm:num_requests_running > 0 and rate(headrace:step_time_seconds_count[2m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.model_name }} has streams and makes no step."
          description: Look at its device, and at its log.

      # Status 200 is a reply that failed after it began.
      - alert: HeadraceRequestsFail
        expr: |
          sum without (handler, status, code, model_name) (
            rate(headrace:request_errors_total{status=~"5..|200"}[5m])
          )
          / sum without (handler, method, status) (
            rate(http_requests_total{method="POST", handler!="/v1/events"}[5m])
          ) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail in the server."
          description: The dashboard's errors panel has their codes.

      - alert: HeadraceStreamsFail
        expr: |
          sum without (replica, finished_reason) (rate(vllm:request_success_total{finished_reason="error"}[5m]))
          / sum without (replica, finished_reason) (rate(vllm:request_success_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the streams of {{ $labels.model_name }} end in an error."
          description: Batches and native streams count here too. Each stream's last event has the cause.

      - alert: HeadraceQueueFull
        expr: sum without (handler, status) (rate(headrace:request_errors_total{code="queue_full"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model_name }} get HTTP 429."
          description: Add replicas, or raise max_queued_streams.

      - alert: HeadraceQueueTimeHigh
        expr: |
          histogram_quantile(0.9, sum without (replica) (rate(vllm:request_queue_time_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the streams of {{ $labels.model_name }} wait over {{ $value | humanizeDuration }}."
          description: Add replicas, unless these are a job's or a batch's streams, which queue on purpose.

      - alert: HeadraceTokensSlow
        expr: |
          histogram_quantile(
            0.9, sum without (replica) (rate(vllm:request_time_per_output_token_seconds_bucket[5m]))
          ) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the streams of {{ $labels.model_name }} take over {{ $value | humanizeDuration }} a token."
          description: Compare the replicas' step times and tokens per step on the dashboard.

      - alert: HeadracePreemptions
        expr: |
          sum without (replica) (rate(vllm:num_preemptions_total[5m]))
          / sum without (replica, finished_reason) (rate(vllm:request_success_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.model_name }} is too small for its streams."
          description: Raise kv_cache_tokens, use kv_cache_dtype fp8, or lower max_num_seqs.

      - alert: HeadraceCacheTierFails
        expr: sum without (replica) (rate(headrace:kv_tier_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Copies of the {{ $labels.tier }} tier of {{ $labels.model_name }} keep failing."
          description: Those blocks are computed instead. The replicas' logs have the cause.

      - alert: HeadraceStreamsKeepMoving
        expr: rate(headrace:migrations_total[10m]) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Streams keep leaving their replicas.
          description: Replicas die, hang or are removed again and again. Look for a lack of memory.

      - alert: HeadraceRedisErrors
        expr: sum without (process) (rate(headrace:redis_errors_total[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Calls to Redis keep failing.
          description: Streams stall while Redis is away or full. The gateways' and replicas' logs have the error.

      - alert: HeadraceRequestLogLosesLines
        expr: rate(headrace:request_log_dropped_lines_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The request log's file does not take its lines.
          description: The gateway's own log has the cause, and the lines.
