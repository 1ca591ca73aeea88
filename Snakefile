from snakemake.utils import min_version

min_version("9.27")


include: "workflow/rules/internals.smk"
include: "workflow/rules/common.smk"
include: "workflow/rules/sweep.smk"
include: "workflow/rules/measure.smk"
include: "workflow/rules/stages.smk"


# The whole pipeline. It ends by printing the answer, also when nothing had to be made.
rule all:
    default_target: True
    input:
        everything,
    localrule: True
    params:
        python=python,
    shell:
        "{params.python} -m speccost.steps show results"


# The same, with the plan tried on prompts that the sweep did not use.
rule confirm:
    input:
        everything,
        confirmations,
    localrule: True
    params:
        python=python,
    shell:
        "{params.python} -m speccost.steps show results"


# Acceptance alone, on all the prompts and with no cell. The rule `acceptance` is the job that measures it.
rule acceptance_only:
    input:
        acceptance_files,
    localrule: True
    params:
        python=python,
    shell:
        "{params.python} -m speccost.steps show_acceptance results"


onsuccess:
    tidy()


onerror:
    after_failure()
