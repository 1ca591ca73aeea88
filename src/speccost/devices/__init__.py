"""Finding, leasing, watching and metering the CPU and GPUs."""
