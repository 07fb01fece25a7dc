"""`rollout.engine=vllm`: each worker samples from a vLLM server of its own."""
