rule measure:
    """One cell, alone on its device."""
    input:
        before_cell,
    output:
        "results/{subject}/cells/{cell}.parquet",
    log:
        "logs/{subject}/cells/{cell}.log",
    priority: shuffled
    threads: cores
    resources:
        gpu=gpus,
        slurm_extra=exclusive,
        sharing=sharing,
    params:
        job=PIPELINE.job,
    shell:
        "{params.job} measure {wildcards.subject:q} {resources.gpu} {wildcards.cell} 2>&1 | tee {log:q}"


rule acceptance:
    """Where the drafter would have proposed the target's own tokens."""
    input:
        before_trace,
    output:
        "results/{subject}/acceptance.parquet",
    log:
        "logs/{subject}/acceptance.log",
    threads: cores
    resources:
        gpu=gpus,
        slurm_extra=exclusive,
        sharing=sharing,
    params:
        job=PIPELINE.job,
    shell:
        "{params.job} acceptance {wildcards.subject:q} {resources.gpu} 2>&1 | tee {log:q}"


rule try_plan:
    """The planned depths against k=0, in real decoding."""
    input:
        plan="results/{subject}/plan.parquet",
    output:
        "results/{subject}/confirm.parquet",
    log:
        "logs/{subject}/confirm.log",
    threads: cores
    resources:
        gpu=gpus,
        slurm_extra=exclusive,
        sharing=sharing,
    params:
        job=PIPELINE.job,
    shell:
        "{params.job} confirm {wildcards.subject:q} {resources.gpu} 2>&1 | tee {log:q}"
