# Site configuration for torchpass, with every key at its default. Keep only the keys that you change.
#
# Later wins, key by key: the defaults, /etc/torchpass/config.yaml, then the file in --site-config or else
# in TORCHPASS_CONFIG. In each file, the job's entry under `partitions` wins over the rest. A list is
# replaced whole.
#
# Durations are seconds, or a number and one unit: 500ms, 30s, 5m, 1h, 2d.
# Sizes are bytes, or a number and a unit: 512MiB, 2GiB (512M is 512MiB, as in Slurm; MB and GB are decimal).
#
#   torchpass config check FILE    validates a file
#   torchpass config show          prints the merged settings and where each came from (--partition NAME)

slurm:
  # How often Slurm is asked about the job's nodes. There is one poller for the whole job.
  poll_interval: 10s
  # Hand back a vacated node that Slurm marks drained or failed, while the job runs.
  release_drained: true
  # Ranks leave a node this long before a maintenance reservation on it starts.
  maintenance_lead: 30m
  # List the job's spares, and the nodes that it has vacated but still holds, in its Comment.
  comment: true
  # A file that the site keeps fresh with `torchpass site publish`. Jobs read it, and do not poll Slurm.
  node_state_file: null
  # When that file is older than this, jobs poll Slurm themselves.
  node_state_max_age: 1m

spares:
  # How many spares `sbatch --torchpass` adds. Other jobs get none unasked.
  default: 1
  # The most spare nodes that one job may hold. null: no cap. Once it is set, no later file can change it.
  max: null
  # The partition in which a job asks for a new spare when it has used one, or holds none. null: it never asks.
  partition: null
  # How long a hard failure waits for such a spare before the job requeues.
  wait: 5m
  # Ask for a spare job only when a node has to be replaced, so that many jobs can share a few idle nodes.
  on_demand: false
  # The QOS of spare jobs. null: the job's own.
  qos: null
  # The reservation that spare jobs run in. null: none.
  reservation: null
  # More options for their sbatch, such as "--nice=-100 --licenses=fabric". They win over the job's own.
  options: null

heartbeat:
  # A node this long silent is lost.
  timeout: 10s

recovery:
  # A rank that keeps its peers waiting this long is hung. null: the script's collective timeout.
  hang_timeout: null
  # A rank that has done nothing for this long at its exit is hung, and is ended once no other rank is at
  # work. Computing, writing and network traffic count as work. One that polls or waits for a child process
  # gets 15 times as long. null: the job waits, as under torchrun.
  exit_timeout: 2m
  # How often a job that has no spare left goes back to the queue. After that it exits with status 75.
  # So does one that has been requeued more often than this (and than 3) without saving any progress.
  max_requeues: 3
  # false: every move and recovery restarts all ranks from memory, and no communicator is aborted or rebuilt.
  live_swap: true
  # Whether a job that cannot go on from a snapshot runs the script again from its first line. auto: if
  # --max-restarts allows it, or the script is seen to load a checkpoint that this job wrote. always: also if it
  # would train from the start, and overwrite its files. never: not even with --max-restarts.
  cold_restart: auto
  # How long NCCL may take to abort or shut down. A rank that stays stuck gets a new process.
  abort_timeout: 30s

# The last safe snapshot goes to disk when no spare is left, on preemption and before the time limit.
snapshots:
  # The share of the time that snapshots may cost. A job takes them as often as this allows, unless it is
  # given a number with --snapshot-every.
  overhead: 1%
  # Where a snapshot goes on disk: an absolute path that all nodes share and all users can write to. Each snapshot gets a
  # folder there that only its owner can open. null: the job's state directory.
  directory: null
  # It is written this long before the job's time limit.
  time_limit_lead: 5m
  # How many of a training's snapshots stay on disk, to go back to. While training lasts the latest always stays.
  keep: 3

# Every node watches its GPUs and ports, and runs these checks. docs/health.md has the signals.
health:
  # The time between two looks at the hardware, and between two runs of a check.
  interval: 5s
  # Commands for every node, where a non-zero exit moves the node's ranks. Each has a name of its own, a
  # command as a list (no shell reads it) and a timeout, 10s if left out. For example:
  #   checks:
  #     - {name: scratch, command: [test, -d, /scratch], timeout: 10s}
  checks: []
  # Changes to the policy. Each names a signal, and gives any of action (ignore, log, move or fail), limit
  # and sustain. For example:
  #   policy:
  #     - {name: ecc_corrected, limit: 1000, sustain: 5m}
  #     - {name: xid_109, action: fail}
  policy: []
  # true: say what the policy would do, and do none of it.
  log_only: false
  # How long NVML may take to answer. After that its process is replaced.
  probe_timeout: 30s
  # Where the kernel shows the InfiniBand, RoCE and EFA ports. null: they are not watched.
  infiniband: /sys/class/infiniband
  # Devices that are not watched: adapters, ports, and GPUs by UUID or model. * and ? work as in a shell.
  # For example: [mlx5_2, "mlx5_4:1", "NVIDIA T400*"]
  ignore_devices: []
  # A node with fewer ports up than this has the signal ib_down. null: any number will do.
  min_ports: null

launch:
  # How long a job waits for its nodes' agents to join.
  join_timeout: 15m

move:
  # The longest that a set-up may take. One that takes far longer in a replacement than it did at the start
  # becomes a warm restart before that.
  prepare_timeout: 30m
  # The longest that ranks wait in a pause before the move is cancelled.
  pause_timeout: 10m
  # The wait before a cancelled move is tried again. It doubles each time.
  retry_interval: 1m
  # How much of a rank's set-up collectives is kept for replay. Past it, only checksums are kept.
  setup_record_limit: 1GiB

transfer:
  # The network interface for state transfer, such as ib0. null: the one that NCCL_SOCKET_IFNAME or
  # GLOO_SOCKET_IFNAME selects, else InfiniBand if present, else the one that reaches the coordinator.
  interface: null
  # The most connections over which one piece of a rank's state is fetched at once.
  streams: 4
  # Whether a live swap sends large pieces of state over the job's own backend, such as NCCL, with TCP as the
  # fallback. auto: only on nodes that have GPUs, and after a failure only if it should be quicker. always, or never.
  fabric: auto
  # A smaller piece goes over TCP, since the backend takes a while to connect. After a failure, a
  # larger one does not hold up the replacement's set-up.
  fabric_min_size: 256MiB

network:
  # The ports on which the launcher, the agents and torch's store listen, such as 20000-20999. A job takes up
  # to four on a node. NCCL and gloo choose their own. null: any free port.
  port_range: null

# docs/monitoring.md has what the command is given, and the metrics.
monitoring:
  # A command for each event, as a list (no shell reads it). It gets the event's JSON on standard input, and no
  # recovery waits for it. null: none. For example:
  #   hook: [/opt/site/bin/alert, --channel, training]
  hook: null
  # After this long it is killed.
  hook_timeout: 30s
  # Where node_exporter's textfile collector looks. Each running job keeps a copy of its metrics there, so all
  # users must be able to write to it. null: they are only in the job's state directory.
  metrics_directory: null

# Keys, or whole sections, that a later file or a flag cannot change: a job that tries is refused. For example:
#   locked: [slurm.poll_interval, health]
locked: []

# Settings for the jobs of one Slurm partition. Each entry takes every section above, and `locked`:
#   partitions:
#     debug:
#       spares: {max: 0}
partitions: {}
