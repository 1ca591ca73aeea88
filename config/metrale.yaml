# A server that is already running, with --telemetry basic. Run once for each depth from 0 to max_depth.
subjects:
  - name: metrale
    kind: server
    flavor: metrale
    url: http://127.0.0.1:8888
    depth: 0  # as the server was started: 0 without --speculative, and otherwise its --num-drafts
    export:
      # The server refuses a table whose key is not its own.
      metrale: {box_class: YOUR_BOX_CLASS, recipe: YOUR_RECIPE, plan_digests: {YOUR_MODE: YOUR_DIGEST}}
widths: [1, 2, 4, 8]
max_depth: 3
