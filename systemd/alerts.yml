# Prometheus alert rules. They expect the reconcilers in a job named "moorage".
# docs/monitoring.md has a section for each alert.
groups:
  - name: moorage
    rules:
      - alert: MoorageNoActiveReconciler
        expr: absent(moorage_active == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No reconciler is serving.
          runbook: docs/monitoring.md#mooragenoactivereconciler
      - alert: MoorageReconcilerOutOfService
        expr: up{job="moorage"} == 0 or moorage_serving == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down, or cut off."
          runbook: docs/monitoring.md#mooragereconcileroutofservice
      - alert: MoorageStandbyLagging
        expr: >-
          rate(moorage_standby_lag_seconds_total[5m]) / rate(moorage_standby_reads_total[5m]) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Reads on {{ $labels.instance }} wait over a quarter of a second for commits."
          runbook: docs/monitoring.md#mooragestandbylagging
      - alert: MoorageCommitsFailing
        expr: increase(moorage_commit_failures_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The database is refusing writes.
          runbook: docs/monitoring.md#mooragecommitsfailing
      - alert: MoorageClaimsSlow
        expr: >-
          histogram_quantile(0.99,
            sum by (le) (rate(moorage_request_seconds_bucket{route="allocations"}[5m]))) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One claim in a hundred takes over half a second.
          runbook: docs/monitoring.md#moorageclaimsslow
      - alert: MoorageHostsSilent
        expr: moorage_host_trouble{trouble="silent"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} is not reporting."
          runbook: docs/monitoring.md#mooragehostssilent
      - alert: MoorageHostConflict
        expr: moorage_host_trouble{trouble="conflict"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Two machines claim the name or ID of {{ $labels.host }}."
          runbook: docs/monitoring.md#mooragehostconflict
      - alert: MoorageReshapeBlocked
        expr: moorage_host_trouble{trouble="blocked"}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} reports a tree that cannot be applied."
          runbook: docs/monitoring.md#mooragereshapeblocked
      - alert: MoorageHostImpaired
        expr: moorage_host_trouble{trouble=~"cannot_build|incomplete|vanished"}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} has the trouble {{ $labels.trouble }}."
          runbook: docs/monitoring.md#mooragehostimpaired
      - alert: MoorageManyHostsInTrouble
        expr: moorage_host_trouble_unnamed > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} more hosts than alerts name have the trouble {{ $labels.trouble }}."
          runbook: docs/monitoring.md#mooragemanyhostsintrouble
      - alert: MoorageHealStalled
        # The time is 0 after a restart or a failover, until the first run.
        expr: time() - moorage_heal_last_success_timestamp_seconds > 1800
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: No heal run has gone well for over half an hour.
          runbook: docs/monitoring.md#mooragehealstalled
      - alert: MoorageDriftRemains
        expr: moorage_heal_findings > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "Heal has left findings of kind {{ $labels.kind }} for two hours."
          runbook: docs/monitoring.md#mooragedriftremains
      - alert: MoorageCloudHealFailing
        # 3 is drift, which has an alert of its own.
        expr: moorage_cloud_heal_status != 0 != 3
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Heal has been unable to judge the OpenStack cloud for an hour.
          runbook: docs/monitoring.md#mooragecloudhealfailing
      - alert: MoorageCloudDriftRemains
        expr: moorage_cloud_drift > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "The OpenStack cloud has had drift of kind {{ $labels.kind }} for two hours."
          runbook: docs/monitoring.md#moorageclouddriftremains
      - alert: MoorageLossUncovered
        expr: moorage_losses_uncovered > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The guests of {{ $value }} {{ $labels.level }}s would not all fit elsewhere."
          runbook: docs/monitoring.md#mooragelossuncovered
      - alert: MoorageCapacityLow
        expr: moorage_used / (moorage_capacity > 0) > 0.9
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Over 90% of {{ $labels.resource_class }} is allocated."
          runbook: docs/monitoring.md#mooragecapacitylow
