# With a load, the answer also says how many GPUs serve it, at what latency and price.
# load:
#   requests_per_second: 5  # or `concurrency: 32` in its place
#   input_tokens: 2000  # without these two, the lengths of your prompts and their answers
#   output_tokens: 400
#   ms_per_token: 30  # the most that 95% of requests may average
#   gpu_hour_price: 2.5

# The keys below are at their defaults.
repeats: 1  # more narrow the intervals
energy: auto  # auto, required or off
search: full  # pruned skips the cells that cannot win
keep_text: false  # true lets text that may quote your prompts into results/ and logs/

measure:
  precision: 0.01  # a cell's windows close once its ratio to k=0 is this steady,
  # max_seconds: 3  # or after this long (10 for a server),
  min_steps: 15  # but never with fewer steps
  timeout_seconds: 900  # for a set-up, a step or a server's start

plan:
  objective: latency  # latency, energy, or weights such as {latency: 2, energy: 1}
  min_gain: 0.01  # what a deeper draft must gain over the choice so far
  tolerance: {}  # how much worse than k=0 a metric may get, such as {stall: 0.5}
