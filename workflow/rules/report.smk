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
    params:
        job=PIPELINE.job,
    localrule: True
    shell:
        "{params.job} report 2>&1 | tee {log:q}"
