from snakemake.utils import min_version

min_version("9.27")


include: "workflow/rules/common.smk"
include: "workflow/rules/sweep.smk"
include: "workflow/rules/measure.smk"
include: "workflow/rules/tables.smk"
include: "workflow/rules/plan.smk"
include: "workflow/rules/report.smk"


rule all:
    default_target: True
    """The whole pipeline. It ends by printing the tables and the answer, also when nothing had to be made."""
    input:
        everything,
    localrule: True
    shell:
        "{JOB} show"


rule confirm:
    """The whole pipeline, and the plan tried on prompts that the sweep did not use."""
    input:
        everything,
        confirmations,
    localrule: True
    shell:
        "{JOB} show"


onstart:
    refusing(PIPELINE.claim_folder)
    hush()


onerror:
    PIPELINE.recover()
