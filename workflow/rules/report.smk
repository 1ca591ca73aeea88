rule report:
    """One page that opens offline."""
    input:
        backends="results/backends.parquet",
        tables=of_each_subject("plan", "distributions", "phases"),
        confirmations=confirmations,
    output:
        "results/report.html",
    log:
        "logs/report.log",
    localrule: True
    params:
        job=PIPELINE.job,
    shell:
        "{params.job} report 2>&1 | tee {log:q}"
