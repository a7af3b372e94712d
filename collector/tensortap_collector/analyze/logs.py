"""A log record's time and severity, read the same way when it is indexed and when it is shown."""

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from tensortap_collector.analyze.values import believable_time

WARNING = 13
ERROR = 17
MAX_SEVERITY = 24
SEVERITIES = {
    "trace": 1,
    "verbose": 1,
    "debug": 5,
    "info": 9,
    "warn": WARNING,
    "warning": WARNING,
    "error": ERROR,
    "critical": 21,
    "fatal": 21,
}


def time_of(record: LogRecord, received: int) -> int:
    return believable_time(record.time_unix_nano or record.observed_time_unix_nano, received)


def severity_of(record: LogRecord) -> int:
    """0 when unknown. Senders that tail files often give only the text."""
    number = record.severity_number
    return number if 0 < number <= MAX_SEVERITY else SEVERITIES.get(record.severity_text.lower(), 0)
