subjects:
  - name: sglang
    kind: server
    flavor: sglang
    # Under speculation SGLang runs only 48 requests at once, unless told otherwise.
    launch: [python3, -m, sglang.launch_server, --model-path, Qwen/Qwen3-8B, --max-running-requests, 64]
    # A plain name is a draft model. For EAGLE: {algorithm: EAGLE3, draft_model_path: NAME}
    draft: Qwen/Qwen3-0.6B
    context: 1024
widths: [1, 2, 4, 8, 16, 32, 64]
max_depth: 4
