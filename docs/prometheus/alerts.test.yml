# promtool test rules docs/prometheus/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a deep DLQ alerts once, and replicas do not add up
    interval: 1m
    input_series:
      - series: poison_guard_dlq_depth{queue="orders", instance="a"}
        values: 150x20
      - series: poison_guard_dlq_depth{queue="orders", instance="b"}
        values: 150x20
      - series: poison_guard_dlq_depth{queue="mail", instance="a"}
        values: 60x20
      - series: poison_guard_dlq_depth{queue="mail", instance="b"}
        values: 60x20
    alert_rule_test:
      - { eval_time: 9m, alertname: PoisonGuardDlqDeep, exp_alerts: [] }
      - eval_time: 11m
        alertname: PoisonGuardDlqDeep
        exp_alerts:
          - exp_labels: { queue: orders, severity: warning }
            exp_annotations:
              summary: 150 messages of orders are in the DLQ

  - name: a failure left for a day alerts, across a look and a restart, unless the DLQ was emptied
    interval: 1m
    input_series:
      - series: poison_guard_dlq_depth{queue="orders"}
        values: 1x300 0 1x300 stale _ 1x900
      - series: poison_guard_dlq_depth{queue="mail"}
        values: 1x600 0x10 1x900
    alert_rule_test:
      - { eval_time: 23h, alertname: PoisonGuardOldFailure, exp_alerts: [] }
      - eval_time: 24h5m
        alertname: PoisonGuardOldFailure
        exp_alerts:
          - exp_labels: { queue: orders, severity: warning }
            exp_annotations:
              summary: The DLQ of orders has not been empty for a day

  - name: a burst of quarantines alerts, and a steady flow, a trickle or retries do not
    interval: 1m
    input_series:
      - series: poison_guard_messages_total{queue="orders", outcome="quarantined"}
        values: 0x70 50x20
      - series: poison_guard_messages_total{queue="steady", outcome="quarantined"}
        values: 0+20x90
      - series: poison_guard_messages_total{queue="trickle", outcome="quarantined"}
        values: 0x70 3x20
      - series: poison_guard_messages_total{queue="trickle", outcome="retried"}
        values: 0x70 500x20
    alert_rule_test:
      - { eval_time: 70m, alertname: PoisonGuardInflowSpike, exp_alerts: [] }
      - eval_time: 72m
        alertname: PoisonGuardInflowSpike
        exp_alerts:
          - exp_labels: { queue: orders, severity: critical }
            exp_annotations:
              summary: Messages of orders are being quarantined much faster than before
      - { eval_time: 80m, alertname: PoisonGuardInflowSpike, exp_alerts: [] }

  - name: a burst alerts in a consumer with no history
    interval: 1m
    input_series:
      - series: poison_guard_messages_total{queue="orders", outcome="quarantined"}
        values: 0 0 50 50
    alert_rule_test:
      - eval_time: 3m
        alertname: PoisonGuardInflowSpike
        exp_alerts:
          - exp_labels: { queue: orders, severity: critical }
            exp_annotations:
              summary: Messages of orders are being quarantined much faster than before

  - name: a blocked key alerts at once and until it is released, and one that waits for a retry does not
    interval: 1m
    input_series:
      - series: poison_guard_parked_keys{queue="orders"}
        values: 0x4 1x4 0x10
      - series: poison_guard_blocked_keys_total{queue="orders"}
        values: 0x4 1x15
      - series: poison_guard_parked_keys{queue="mail"}
        values: 1x20
      - series: poison_guard_blocked_keys_total{queue="mail"}
        values: 0x20
    alert_rule_test:
      - eval_time: 5m
        alertname: PoisonGuardKeyBlocked
        exp_alerts:
          - exp_labels: { queue: orders, severity: critical }
            exp_annotations:
              summary: A key of orders waits until its quarantined message is replayed or discarded
      - { eval_time: 11m, alertname: PoisonGuardKeyBlocked, exp_alerts: [] }

  - name: keys that stay parked alert, unless the DLQ is known to be empty
    interval: 1m
    input_series:
      - series: poison_guard_parked_keys{queue="orders"}
        values: 1x20
      - series: poison_guard_dlq_depth{queue="orders"}
        values: 1x20
      - series: poison_guard_parked_keys{queue="own-dlx"}
        values: 1x20
      - series: poison_guard_parked_keys{queue="mail"}
        values: 1x20
      - series: poison_guard_dlq_depth{queue="mail"}
        values: 0x20
    alert_rule_test:
      - { eval_time: 14m, alertname: PoisonGuardKeysParked, exp_alerts: [] }
      - eval_time: 16m
        alertname: PoisonGuardKeysParked
        exp_alerts:
          - exp_labels: { queue: orders, severity: critical }
            exp_annotations:
              summary: Keys of orders have been waiting for longer than retries take
          - exp_labels: { queue: own-dlx, severity: critical }
            exp_annotations:
              summary: Keys of own-dlx have been waiting for longer than retries take

  - name: a lasting stall or open breaker alerts, and a short one does not
    interval: 1m
    input_series:
      - series: poison_guard_stalled{queue="orders"}
        values: 0 1 0 1x10
      - series: poison_guard_breaker_open{queue="orders"}
        values: 0 1 0 1x10
    alert_rule_test:
      - { eval_time: 4m, alertname: PoisonGuardStalled, exp_alerts: [] }
      - eval_time: 5m
        alertname: PoisonGuardStalled
        exp_alerts:
          - exp_labels: { queue: orders, severity: critical }
            exp_annotations:
              summary: The broker does not store the retried or quarantined messages of orders
      - { eval_time: 7m, alertname: PoisonGuardBreakerOpen, exp_alerts: [] }
      - eval_time: 8m
        alertname: PoisonGuardBreakerOpen
        exp_alerts:
          - exp_labels: { queue: orders, severity: critical }
            exp_annotations:
              summary: Each message of orders fails, so the consumer has slowed down

  - name: suspects that stay alert, and those that pass do not
    interval: 1m
    input_series:
      - series: poison_guard_suspects{queue="orders"}
        values: 0 900 0 0 0 1x10
    alert_rule_test:
      - { eval_time: 8m, alertname: PoisonGuardIsolating, exp_alerts: [] }
      - eval_time: 11m
        alertname: PoisonGuardIsolating
        exp_alerts:
          - exp_labels: { queue: orders, severity: warning }
            exp_annotations:
              summary: Messages of orders have been suspected of crashing the consumer for 5 minutes

  - name: a lost queue alerts for an hour, also if it was found at start-up
    interval: 1m
    input_series:
      - series: poison_guard_queues_lost_total{queue="orders"}
        values: 1x90
      - series: poison_guard_queues_lost_total{queue="mail"}
        values: 0x90
    alert_rule_test:
      - eval_time: 1m
        alertname: PoisonGuardQueueLost
        exp_alerts:
          - exp_labels: { queue: orders, severity: critical }
            exp_annotations:
              summary: A queue of the guard of orders was deleted, with its messages
      - { eval_time: 62m, alertname: PoisonGuardQueueLost, exp_alerts: [] }
