rule plan:
    """The depth for each width, the reasons, and the exports."""
    input:
        table="results/{subject}/cost_table.parquet",
        sweep="results/{subject}/sweep.parquet",
    output:
        plan="results/{subject}/plan.parquet",
        remarks="results/{subject}/remarks.jsonl",
        roofline="results/{subject}/roofline.parquet",
        exports="results/{subject}/export/README.md",
    log:
        "logs/{subject}/plan.log",
    localrule: True
    params:
        job=PIPELINE.job,
    shell:
        "{params.job} plan {wildcards.subject:q} 2>&1 | tee {log:q}"


rule backends:
    """The best subject at each width."""
    input:
        plans=of_each_subject("plan"),
    output:
        "results/backends.parquet",
    log:
        "logs/backends.log",
    localrule: True
    params:
        job=PIPELINE.job,
    shell:
        "{params.job} backends 2>&1 | tee {log:q}"
