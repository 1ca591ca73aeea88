rule sweep:
    """Checks a subject, fetches its models and lists its cells."""
    output:
        "results/{subject}/sweep.parquet",
    log:
        "logs/{subject}/sweep.log",
    localrule: True
    params:
        settings=settings("sweep"),
    shell:
        "{JOB} sweep {wildcards.subject:q} 2>&1 | tee {log:q}"
