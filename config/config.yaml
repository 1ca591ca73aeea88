# The subjects of a run that names none. README.md in this folder lists every key and its default.
subjects:
  - name: smollm2
    kind: engine
    target: HuggingFaceTB/SmolLM2-360M-Instruct
    draft: HuggingFaceTB/SmolLM2-135M-Instruct
