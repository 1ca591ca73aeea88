# Any scheduler with a submit command. Needs the cluster extra. This one is for PBS Pro: copy the folder and
# put in your own. It must pass on the environment (-V here), and give a job with no GPU a node to itself.
executor: cluster-generic
jobs: 32
latency-wait: 60
cluster-generic-submit-cmd: >-
  qsub -V
  -l select=1:ncpus={threads}:ngpus={resources.gpu}:mem={resources.mem_mb}mb
  -l place={resources.sharing}
  -l walltime=00:{resources.runtime}:00
cluster-generic-cancel-cmd: qdel
default-resources:
  runtime: 30  # minutes
  mem_mb: 16000
