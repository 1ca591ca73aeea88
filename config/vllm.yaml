# vLLM, which speccost starts at each depth.
subjects:
  - name: vllm
    kind: server
    flavor: vllm
    # Your own command, as a list or pasted under `launch: |`. It may be `docker run`.
    launch: [vllm, serve, meta-llama/Llama-3.1-8B-Instruct, --max-model-len, 4096]
    draft: yuhuili/EAGLE3-LLaMA3.1-Instruct-8B  # a head, a draft model, mtp or ngram
    # draft: [yuhuili/EAGLE3-LLaMA3.1-Instruct-8B, ngram]  # in its place, a list to choose from
    context: 1024  # tokens in each sequence; without it, that of your prompts
    # context: [512, 2048]  # in its place, a list
    # prompts: requests.jsonl  # your own traffic gives your own acceptance
    # sampling: {temperature: 0.7, top_p: 0.9}  # without it, each request's own, or else the server's

widths: [1, 2, 4, 8, 16, 32, 64]  # sequences in a batch
max_depth: 4  # drafts in a step, from 0 up to this
