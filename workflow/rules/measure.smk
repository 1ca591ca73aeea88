rule measure:
    """Visits a block of cells in rounds, alone on its device, and says where each one's record is."""
    input:
        request=str(REQUEST),
        sweeps=sweeps_of_block,
        acceptance=acceptance_of_block,
    output:
        temp("results/{subject}/unfinished/block{block}.json"),
    log:
        "logs/{subject}/measure{block}.log",
    threads: cores
    resources:
        gpu=gpus,
        slurm_extra=exclusive,
        sharing=sharing,
    params:
        python=python,
    shell:
        step("measure", SUBJECT, GPUS, "--block {wildcards.block}")


rule record:
    """One cell. It fails if the cell did, and an earlier record stays until there is a new one."""
    input:
        request=request_for("results/{variant}/cells/{cell}.parquet"),
        block=block_of_cell,
    output:
        update("results/{variant}/cells/{cell}.parquet"),
    log:
        "logs/{variant}/cells/{cell}.log",
    priority: 1
    localrule: True
    params:
        python=python,
    shell:
        PUT_IN_PLACE


rule acceptance:
    """How much of each drafter's proposals the target keeps, at each context."""
    input:
        request=str(REQUEST),
        sweeps=sweeps_to_trace,
    output:
        temp("results/{subject}/unfinished/acceptance.json"),
    log:
        "logs/{subject}/acceptance.log",
    threads: cores
    resources:
        gpu=gpus,
        slurm_extra=exclusive,
        sharing=sharing,
    params:
        python=python,
    shell:
        step("acceptance", SUBJECT, GPUS)


rule trace:
    """The acceptance of one drafter at one context. It fails if that was not measured."""
    input:
        request=request_for("results/{variant}/acceptance.parquet"),
        job=job_of_trace,
    output:
        update("results/{variant}/acceptance.parquet"),
    log:
        "logs/{variant}/trace.log",
    localrule: True
    params:
        python=python,
    shell:
        PUT_IN_PLACE


rule try_plan:
    """The planned depths against k=0, in real decoding, and a server under its load."""
    input:
        request=request_for("results/{subject}/confirm.parquet"),
        plan="results/{subject}/plan.parquet",
    output:
        update("results/{subject}/confirm.parquet"),
        update("results/{subject}/confirm_load.parquet"),
    log:
        "logs/{subject}/confirm.log",
    threads: cores
    resources:
        gpu=gpus,
        slurm_extra=exclusive,
        sharing=sharing,
    params:
        python=python,
    shell:
        step("confirm", SUBJECT, GPUS)
