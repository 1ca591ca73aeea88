"""Batched greedy speculative decoding of Llama-family models, on the CPU and on CUDA."""
