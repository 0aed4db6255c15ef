# Alerts for lapin-poison-guard. Tune the thresholds to your traffic. ../monitoring.md explains them.
groups:
  - name: poison-guard
    rules:
      # Each replica reports the same depth. It dips while an operator reads the DLQ, and is absent during a restart.
      - record: queue:dlq_depth:max5m
        expr: max by (queue) (max_over_time(poison_guard_dlq_depth[5m]))

      - alert: PoisonGuardDlqDeep
        expr: queue:dlq_depth:max5m > 100
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} messages of {{ $labels.queue }} are in the DLQ"

      - alert: PoisonGuardOldFailure
        expr: queue:dlq_depth:max5m > 0
        for: 24h
        labels: { severity: warning }
        annotations:
          summary: "The DLQ of {{ $labels.queue }} has not been empty for a day"

      # Over 10 in five minutes, and over three times the rate of the hour before.
      - alert: PoisonGuardInflowSpike
        expr: |
          sum by (queue) (increase(poison_guard_messages_total{outcome="quarantined"}[5m])) > 10
          unless
          sum by (queue) (rate(poison_guard_messages_total{outcome="quarantined"}[5m]))
            <= 3 * sum by (queue) (rate(poison_guard_messages_total{outcome="quarantined"}[1h] offset 5m))
        labels: { severity: critical }
        annotations:
          summary: "Messages of {{ $labels.queue }} are being quarantined much faster than before"

      - alert: PoisonGuardKeyBlocked
        expr: |
          sum by (queue) (poison_guard_parked_keys) > 0
          and sum by (queue) (increase(poison_guard_blocked_keys_total[20m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "A key of {{ $labels.queue }} waits until its quarantined message is replayed or discarded"

      # This one outlasts a restart. Keep `for` above the sum of your retry delays.
      - alert: PoisonGuardKeysParked
        expr: sum by (queue) (poison_guard_parked_keys) > 0 unless queue:dlq_depth:max5m == 0
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "Keys of {{ $labels.queue }} have been waiting for longer than retries take"

      - alert: PoisonGuardStalled
        expr: sum by (queue) (poison_guard_stalled) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The broker does not store the retried or quarantined messages of {{ $labels.queue }}"

      - alert: PoisonGuardBreakerOpen
        expr: sum by (queue) (poison_guard_breaker_open) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Each message of {{ $labels.queue }} fails, so the consumer has slowed down"

      - alert: PoisonGuardIsolating
        expr: max by (queue) (max_over_time(poison_guard_suspects[1m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Messages of {{ $labels.queue }} have been suspected of crashing the consumer for 5 minutes"

      # A loss that is found at start-up is counted before the first scrape, so `increase` would miss it.
      - alert: PoisonGuardQueueLost
        expr: |
          sum by (queue) (
            poison_guard_queues_lost_total > 0
            unless poison_guard_queues_lost_total == poison_guard_queues_lost_total offset 1h
          )
        labels: { severity: critical }
        annotations:
          summary: "A queue of the guard of {{ $labels.queue }} was deleted, with its messages"
