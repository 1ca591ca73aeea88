# Published launch lines, each under its source.
# vLLM's recipe for Qwen3.5 and 3.6.
mtp:
  flavor: vllm
  launch: |
    vllm serve Qwen/Qwen3.6-35B-A3B \
      --tensor-parallel-size 8 \
      --max-model-len 262144 \
      --reasoning-parser qwen3 \
      --speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'
# The same recipe.
docker:
  flavor: vllm
  draft: mtp
  launch: >
    docker run --gpus all \
      -p 8000:8000 \
      --ipc=host \
      -v ~/.cache/huggingface:/root/.cache/huggingface \
      vllm/vllm-openai Qwen/Qwen3.5-397B-A17B \
        --tensor-parallel-size 8 \
        --reasoning-parser qwen3 \
        --enable-prefix-caching
# The same recipe.
detached:
  flavor: vllm
  draft: mtp
  launch: docker run -itd --name qwen35b-cpu \
    --network host \
    --shm-size 16g \
    -v ~/.cache/huggingface:/root/.cache/huggingface \
    vllm/vllm-openai-cpu:latest-x86_64 \
    --model Qwen/Qwen3.5-35B-A3B \
    --host 0.0.0.0 \
    --port 8000
# vLLM's guide to Docker.
token:
  flavor: vllm
  draft: ngram
  launch: |
    docker run --runtime nvidia --gpus all \
        -v ~/.cache/huggingface:/root/.cache/huggingface \
        --env "HF_TOKEN=$HF_TOKEN" \
        -p 8000:8000 \
        --ipc=host \
        vllm/vllm-openai:latest \
        --model Qwen/Qwen3-0.6B
# The model card of GLM-4.7.
dotted:
  flavor: vllm
  launch: |
    vllm serve zai-org/GLM-4.7-FP8 \
         --tensor-parallel-size 4 \
         --speculative-config.method mtp \
         --speculative-config.num_speculative_tokens 1 \
         --tool-call-parser glm47 \
         --reasoning-parser glm45 \
         --enable-auto-tool-choice \
         --served-model-name glm-4.7-fp8
# vLLM's recipe for gpt-oss, with the name of its file for EAGLE-3 filled in.
file:
  flavor: vllm
  launch: |
    export VLLM_USE_FLASHINFER_MOE_MXFP4_MXFP8=1
    vllm serve openai/gpt-oss-120b \
      --config GPT-OSS_EAGLE3_Blackwell.yaml \
      --tensor-parallel-size 1
# A user's guide to vLLM.
cards:
  flavor: vllm
  draft: ngram
  launch: |
    CUDA_VISIBLE_DEVICES=0,1,2,3 vllm serve Qwen/Qwen2.5-0.5B-Instruct \
      --pipeline-parallel-size 2 \
      --tensor-parallel-size 2
# A user's script for SGLang, cut short.
sglang:
  flavor: sglang
  launch: |
    SGLANG_ENABLE_SPEC_V2=1 python -m sglang.launch_server \
      --model-path Qwen/Qwen3.5-122B-A10B-FP8 --port 8000 \
      --tp-size 8 \
      --mem-fraction-static 0.8 \
      --context-length 262144 \
      --reasoning-parser qwen3 \
      --speculative-algo NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4
# SGLang's guide to installing it, with the token passed by name.
sglang-docker:
  flavor: sglang
  draft: ngram
  launch: |
    docker run --gpus all \
        --shm-size 32g \
        -p 30000:30000 \
        -v ~/.cache/huggingface:/root/.cache/huggingface \
        --env HF_TOKEN \
        --ipc=host \
        lmsysorg/sglang:latest \
        python3 -m sglang.launch_server --model-path meta-llama/Llama-3.1-8B-Instruct --host 0.0.0.0 --port 30000
