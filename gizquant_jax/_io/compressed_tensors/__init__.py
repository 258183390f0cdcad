"""compressed-tensors, the container that llm-compressor writes and vLLM serves."""
