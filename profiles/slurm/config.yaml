# Needs the slurm extra. Copy this folder and fill in your cluster's names; docs/clusters.md explains them.
executor: slurm
jobs: 32
latency-wait: 60
# sacct never reports on a cluster without accounting, and the default first check comes after 40 s.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 3
seconds-between-status-checks: 3
default-resources:
  runtime: 30  # minutes
  mem_mb: 16000
  # slurm_account: my-account
  # slurm_partition: gpu
  # gpu_model: h100  # a table refuses cells from different cards
