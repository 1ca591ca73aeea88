# A server that is already running, with --telemetry basic. Run once for each depth from 0 to max_depth.
subjects:
  - name: metrale
    kind: server
    flavor: metrale
    url: http://127.0.0.1:8888
    depth: 0  # as the server was started: 0 without --speculative, and otherwise its --num-drafts
    # A running server has the one drafter that it was started with, so there is no list for `draft`.
    # context: [1024, 4096]  # tokens in each sequence, one or a list; without it, that of your prompts
    # prompts: requests.jsonl  # your own traffic gives your own acceptance
    # sampling: {temperature: 0.7, top_p: 0.9}  # without it, each request's own, or else the server's
    export:
      # The server refuses a table whose key is not its own.
      metrale: {box_class: YOUR_BOX_CLASS, recipe: YOUR_RECIPE, plan_digests: {YOUR_MODE: YOUR_DIGEST}}

widths: [1, 2, 4, 8]  # sequences in a batch
max_depth: 3  # drafts in a step, from 0 up to this
