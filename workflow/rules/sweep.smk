rule sweep:
    """Checks a subject, fetches its models and lists its cells."""
    input:
        nothing,
    output:
        "results/{subject}/sweep.parquet",
    log:
        "logs/{subject}/sweep.log",
    localrule: True
    params:
        job=PIPELINE.job,
    shell:
        "{params.job} sweep {wildcards.subject:q} 2>&1 | tee {log:q}"
