# SGLang, which speccost starts at each depth.
subjects:
  - name: sglang
    kind: server
    flavor: sglang
    # Your own command, as a list or pasted under `launch: |`. It may be `docker run`.
    # Under speculation SGLang runs only 48 requests at once, unless told otherwise.
    launch: [python3, -m, sglang.launch_server, --model-path, Qwen/Qwen3-8B, --max-running-requests, 64]
    draft: Qwen/Qwen3-0.6B  # a draft model, a head such as EAGLE-3, mtp or ngram
    # draft: [Qwen/Qwen3-0.6B, ngram]  # in its place, a list to choose from
    context: 1024  # tokens in each sequence; without it, that of your prompts
    # context: [1024, 4096]  # in its place, a list
    # prompts: requests.jsonl  # your own traffic gives your own acceptance
    # sampling: {temperature: 0.7, top_p: 0.9}  # without it, each request's own, or else the server's

widths: [1, 2, 4, 8, 16, 32, 64]  # sequences in a batch
max_depth: 4  # drafts in a step, from 0 up to this
