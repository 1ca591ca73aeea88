# A rule for each stage in speccost.steps.stages: validate, distributions, cost_table, predict, combine, plan,
# capacity and acceptance_tables. That table says what each file is made from.

for stage in (*STAGES, ACCEPTANCE):

    rule:
        name:
            stage.name
        input:
            partial(inputs_of, stage),
        output:
            [f"results/{{place}}/{name}" for name in stage.outputs],
        log:
            f"logs/{{place}}/{stage.name}.log",
        wildcard_constraints:
            place=one_of(tasks_by_place(stage)),
        localrule: True
        params:
            python=python,
            stage=stage.name,
        shell:
            step("{params.stage}", "results/{wildcards.place:q}")


rule report:
    """The recommendation among all the subjects, and one page that opens offline."""
    input:
        report_inputs,
        confirmations,
    output:
        [f"results/{name}" for name in REPORT.outputs],
    log:
        "logs/report.log",
    localrule: True
    params:
        python=python,
    shell:
        step("report", "results")
