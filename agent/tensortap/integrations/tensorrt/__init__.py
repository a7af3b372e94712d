"""Adapters for TensorRT's logger, error recorder, profiler and ONNX parser."""

from tensortap.integrations.tensorrt.adapters import ErrorRecorder, Logger, recording
from tensortap.integrations.tensorrt.parser import parse, parser_errors
from tensortap.integrations.tensorrt.profiler import Profiler

__all__ = ["ErrorRecorder", "Logger", "Profiler", "parse", "parser_errors", "recording"]
