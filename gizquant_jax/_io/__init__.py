"""Checkpoints on disk: safetensors with our own or ComfyUI's weights, GGUF and ONNX."""
