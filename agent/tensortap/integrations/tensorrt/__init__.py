"""Adapters for TensorRT's logger, error recorder, profiler and ONNX parser."""

from tensortap.integrations.tensorrt.adapters import (
    ErrorRecorder,
    Logger,
    Profiler,
    parse,
    parser_errors,
    recording,
)

__all__ = ["ErrorRecorder", "Logger", "Profiler", "parse", "parser_errors", "recording"]
