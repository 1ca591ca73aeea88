# llama.cpp, which speccost starts at each depth. This is sized for a small CPU.
# In a checkout, scripts/example-llamacpp makes these two GGUF files and runs it.
subjects:
  - name: llamacpp
    kind: server
    flavor: llamacpp
    # Your own command, without the flags for speculation. -np must cover the widest batch.
    launch: [llama-server, -m, smollm2-360M.gguf, -np, 4, -c, 4096, --offline]
    draft: smollm2-135M.gguf
    # draft: [smollm2-135M.gguf, another.gguf]  # in its place, a list to choose from
    gpus: 0  # 1 for a CUDA build of llama.cpp
    context: 64  # tokens in each sequence; without it, that of your prompts
    # context: [64, 512]  # in its place, a list
    # prompts: requests.jsonl  # your own traffic gives your own acceptance
    # sampling: {temperature: 0.7, top_p: 0.9}  # without it, each request's own, or else the server's
    acceptance_steps: 200  # on a GPU, leave these two out for a closer figure
    acceptance_tokens: 32

widths: [1, 2, 4]  # sequences in a batch
max_depth: 2  # drafts in a step, from 0 up to this
