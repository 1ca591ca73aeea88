# Prices Llama-3.1-8B with Llama-3.2-1B as its drafter. Nothing is downloaded.
subjects:
  - name: llama-8b
    kind: engine
    target: llama-3.1-8b
    draft: llama-3.2-1b
    weights: random
    device: cuda
    context: 512
    # Random weights cannot show acceptance. Replace this with your pair's rate.
    acceptance: 0.7
widths: [1, 4]
max_depth: 1
