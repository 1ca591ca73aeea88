subjects:
  - {name: steps, kind: python, factory: "steps.py:make", device: cpu, threads: 1}
widths: [1]
max_depth: 1
energy: "off"
measure: {max_seconds: 0.05, max_contention: 1}
