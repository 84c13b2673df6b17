# For `promtool test rules`. A series has a value for each minute.
rule_files: [../../deploy/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: healthy, with a model that sleeps and one that has scaled to zero
    interval: 1m
    input_series:
      - {series: 'headrace:router_queued_streams', values: 0x40}
      - {series: 'headrace:model_replicas{model_name="asleep"}', values: 0x40}
      - {series: 'headrace:model_asleep{model_name="asleep"}', values: 1x40}
      - {series: 'headrace:model_min_replicas{model_name="asleep"}', values: 1x40}
      - {series: 'headrace:model_replicas{model_name="idle"}', values: 0x40}
      - {series: 'headrace:model_asleep{model_name="idle"}', values: 0x40}
      - {series: 'headrace:model_min_replicas{model_name="idle"}', values: 0x40}
      - {series: 'headrace:model_queued_streams{model_name="idle"}', values: 0x40}
      - {series: 'vllm:num_requests_running{model_name="m", replica="r"}', values: 5x40}
      - {series: 'headrace:step_time_seconds_count{model_name="m", replica="r"}', values: 0+600x40}
      - {series: 'http_requests_total{handler="/v1/completions", method="POST", status="4xx"}', values: 0+100x40}
      - {series: 'headrace:request_errors_total{handler="/v1/completions", status="400", code="invalid_request"}', values: 0+100x40}
      - {series: 'headrace:migrations_total', values: 0x20 9x20}
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 30m, exp_samples: []}

  - name: no metrics
    interval: 1m
    input_series:
      - {series: 'headrace:router_queued_streams', values: 0x5 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 30m, exp_samples: [{labels: '{alertname="HeadraceDown"}', value: 1}]}

  - name: every other fault
    interval: 1m
    input_series:
      - {series: 'headrace:router_queued_streams', values: 0x40}
      - {series: 'headrace:model_replicas{model_name="gone"}', values: 0x40}
      - {series: 'headrace:model_asleep{model_name="gone"}', values: 0x40}
      - {series: 'headrace:model_min_replicas{model_name="gone"}', values: 1x40}
      - {series: 'vllm:num_requests_running{model_name="m", replica="r"}', values: 5x40}
      - {series: 'headrace:step_time_seconds_count{model_name="m", replica="r"}', values: 7x40}
      - {series: 'http_requests_total{handler="/v1/completions", method="POST", status="2xx"}', values: 0+100x40}
      - {series: 'headrace:request_errors_total{handler="/v1/completions", status="200", code="replica_failed", model_name="m"}', values: 0+10x40}
      - {series: 'headrace:request_errors_total{handler="/v1/completions", status="429", code="queue_full", model_name="m"}', values: 0+1x40}
      - {series: 'vllm:request_success_total{model_name="m", replica="r", finished_reason="eos"}', values: 0+90x40}
      - {series: 'vllm:request_success_total{model_name="m", replica="r", finished_reason="error"}', values: 0+10x40}
      - {series: 'vllm:num_preemptions_total{model_name="m", replica="r"}', values: 0+20x40}
      - {series: 'vllm:request_queue_time_seconds_bucket{model_name="m", replica="r", le="10.0"}', values: 0+50x40}
      - {series: 'vllm:request_queue_time_seconds_bucket{model_name="m", replica="r", le="+Inf"}', values: 0+100x40}
      - {series: 'vllm:request_time_per_output_token_seconds_bucket{model_name="m", replica="r", le="0.5"}', values: 0+50x40}
      - {series: 'vllm:request_time_per_output_token_seconds_bucket{model_name="m", replica="r", le="+Inf"}', values: 0+100x40}
      - {series: 'headrace:kv_tier_failures_total{model_name="m", replica="r", tier="disk"}', values: 0+1x40}
      - {series: 'headrace:migrations_total', values: 0+1x40}
      - {series: 'headrace:redis_errors_total{process="router"}', values: 0+1x40}
      - {series: 'headrace:request_log_dropped_lines_total', values: 0+1x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="HeadraceModelHasNoReplica"}', value: 1}
          - {labels: '{alertname="HeadraceReplicaStalled"}', value: 1}
          - {labels: '{alertname="HeadraceRequestsFail"}', value: 1}
          - {labels: '{alertname="HeadraceStreamsFail"}', value: 1}
          - {labels: '{alertname="HeadraceQueueFull"}', value: 1}
          - {labels: '{alertname="HeadraceQueueTimeHigh"}', value: 1}
          - {labels: '{alertname="HeadraceTokensSlow"}', value: 1}
          - {labels: '{alertname="HeadracePreemptions"}', value: 1}
          - {labels: '{alertname="HeadraceCacheTierFails"}', value: 1}
          - {labels: '{alertname="HeadraceStreamsKeepMoving"}', value: 1}
          - {labels: '{alertname="HeadraceRedisErrors"}', value: 1}
          - {labels: '{alertname="HeadraceRequestLogLosesLines"}', value: 1}
