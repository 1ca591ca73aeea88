# Measured on subject llama-8b (engine, NVIDIA H100 80GB HBM3). Another engine's or device's costs will differ. Acceptance was given, not measured.
speculative_config:
  max_draft_len: 1
  draft_len_schedule:
    4: 1
