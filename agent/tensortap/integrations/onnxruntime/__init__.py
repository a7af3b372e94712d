"""Loads and watches ONNX Runtime sessions."""
