rule validate:
    """Refuses the table, or gathers its records."""
    input:
        cells=cells,
    output:
        "results/{subject}/records.parquet",
    log:
        "logs/{subject}/validate.log",
    localrule: True
    params:
        job=PIPELINE.job,
    shell:
        "{params.job} validate {wildcards.subject:q} 2>&1 | tee {log:q}"


rule cost_table:
    """Milliseconds, joules and tokens for each width and depth."""
    input:
        records="results/{subject}/records.parquet",
        trace=trace,
    output:
        parquet="results/{subject}/cost_table.parquet",
        csv="results/{subject}/cost_table.csv",
    log:
        "logs/{subject}/cost_table.log",
    localrule: True
    params:
        job=PIPELINE.job,
    shell:
        "{params.job} cost_table {wildcards.subject:q} 2>&1 | tee {log:q}"


rule distributions:
    """Each stage's median and p95."""
    input:
        records="results/{subject}/records.parquet",
        cells=cells,
    output:
        "results/{subject}/distributions.parquet",
    log:
        "logs/{subject}/distributions.log",
    localrule: True
    params:
        job=PIPELINE.job,
    shell:
        "{params.job} distributions {wildcards.subject:q} 2>&1 | tee {log:q}"


rule phases:
    """Where the time of a step goes."""
    input:
        records="results/{subject}/records.parquet",
        cells=cells,
    output:
        "results/{subject}/phases.parquet",
    log:
        "logs/{subject}/phases.log",
    localrule: True
    params:
        job=PIPELINE.job,
    shell:
        "{params.job} phases {wildcards.subject:q} 2>&1 | tee {log:q}"
