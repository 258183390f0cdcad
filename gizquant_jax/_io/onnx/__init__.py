"""Checkpoints in ONNX."""
