# Prometheus's rules for the metrics in docs/monitoring.md. Name this file under `rule_files`.
# A job's metrics move with its coordinator, and a killed job leaves its file behind. So only fresh files count,
# and alerts leave out the instance.
groups:
  - name: torchpass
    rules:
      - record: torchpass:fresh
        expr: time() - torchpass_updated_timestamp_seconds < 180

      - record: torchpass:training
        expr: torchpass_phase{phase="training"} == 1 and on (instance, job_id) torchpass:fresh

      - alert: TorchpassJobUncovered
        expr: |
          max by (job_id, user, account, partition) (
            torchpass_survives{trouble="node_loss"} and on (instance, job_id) torchpass:training
          ) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} of {{ $labels.user }} would not survive the loss of a node
          description: It has no spare or no snapshot. `torchpass status {{ $labels.job_id }}` says which.

      - alert: TorchpassJobStalled
        expr: |
          min by (job_id, user, account, partition) (
            time() - torchpass_step_timestamp_seconds and on (instance, job_id) torchpass:training
          ) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} of {{ $labels.user }} has begun no step for {{ $value | humanizeDuration }}
          description: It may be evaluating, or stuck. Look at `torchpass status {{ $labels.job_id }}`.

      - alert: TorchpassRecoverySlow
        expr: |
          max by (job_id, user, account, partition) (
            torchpass_phase{phase="recovering"} and on (instance, job_id) torchpass:fresh
          ) == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_id }} of {{ $labels.user }} has been recovering for 15 minutes
          description: Its GPUs are idle. It may be waiting for a spare from the queue.

      - alert: TorchpassJobOftenInterrupted
        expr: |
          sum by (job_id, user, account, partition) (increase(torchpass_interruptions_total[1h])) >= 5
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} of {{ $labels.user }} was interrupted five times or more in an hour
          description: "`torchpass report {{ $labels.job_id }}` lists the causes and the nodes."

      - alert: TorchpassJobSilent
        expr: |
          time() - max by (job_id, user, account, partition) (torchpass_updated_timestamp_seconds) > 180
        for: 5m
        labels: {severity: info}
        annotations:
          summary: Job {{ $labels.job_id }} of {{ $labels.user }} no longer updates its metrics
          description: It is suspended, cut off or killed. If it has ended, delete torchpass-{{ $labels.job_id }}.prom.

      - alert: TorchpassNodeUnhealthy
        expr: |
          max by (job_id, user, account, partition, node) (
            torchpass_node_trouble{health="unhealthy"} and on (instance, job_id) torchpass:fresh
          )
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_id }} has found {{ $labels.node }} unhealthy
          description: "`torchpass status {{ $labels.job_id }}` gives the finding. Check the node, and drain it."

      - alert: TorchpassWatcherBlind
        expr: |
          max by (job_id, user, account, partition, node) (
            torchpass_node_trouble{health="unknown"} and on (instance, job_id) torchpass:fresh
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} cannot watch the hardware of {{ $labels.node }}
          description: A fault there would come unannounced. `torchpass status {{ $labels.job_id }}` says why.

      - alert: TorchpassVacatedNodeHeld
        expr: |
          max by (job_id, user, account, partition) (
            torchpass_nodes{role="vacated"} and on (instance, job_id) torchpass:fresh
          ) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Job {{ $labels.job_id }} of {{ $labels.user }} holds a node that it cannot use
          description: The node cannot be repaired until the job lets go of it.
