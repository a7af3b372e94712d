from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Worker(_message.Message):
    __slots__ = ("id", "service", "service_version", "host", "pod", "pid", "rank", "gpu", "gpu_model", "gpu_driver", "replica", "role")
    ID_FIELD_NUMBER: _ClassVar[int]
    SERVICE_FIELD_NUMBER: _ClassVar[int]
    SERVICE_VERSION_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    POD_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    GPU_MODEL_FIELD_NUMBER: _ClassVar[int]
    GPU_DRIVER_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    id: str
    service: str
    service_version: str
    host: str
    pod: str
    pid: str
    rank: str
    gpu: str
    gpu_model: str
    gpu_driver: str
    replica: str
    role: str
    def __init__(self, id: _Optional[str] = ..., service: _Optional[str] = ..., service_version: _Optional[str] = ..., host: _Optional[str] = ..., pod: _Optional[str] = ..., pid: _Optional[str] = ..., rank: _Optional[str] = ..., gpu: _Optional[str] = ..., gpu_model: _Optional[str] = ..., gpu_driver: _Optional[str] = ..., replica: _Optional[str] = ..., role: _Optional[str] = ...) -> None: ...

class IssueHead(_message.Message):
    __slots__ = ("title", "kind", "service", "grouped_by", "model")
    TITLE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    SERVICE_FIELD_NUMBER: _ClassVar[int]
    GROUPED_BY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    title: str
    kind: str
    service: str
    grouped_by: str
    model: str
    def __init__(self, title: _Optional[str] = ..., kind: _Optional[str] = ..., service: _Optional[str] = ..., grouped_by: _Optional[str] = ..., model: _Optional[str] = ...) -> None: ...

class FailedRequest(_message.Message):
    __slots__ = ("time_unix_micro", "worker", "trace_id")
    TIME_UNIX_MICRO_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    TRACE_ID_FIELD_NUMBER: _ClassVar[int]
    time_unix_micro: int
    worker: str
    trace_id: bytes
    def __init__(self, time_unix_micro: _Optional[int] = ..., worker: _Optional[str] = ..., trace_id: _Optional[bytes] = ...) -> None: ...

class Occurrence(_message.Message):
    __slots__ = ("time_unix_micro", "worker", "host", "type", "message", "stack", "context", "trace_id", "span_id", "request_ids", "anomaly", "error_status", "count", "tensor")
    TIME_UNIX_MICRO_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    TRACE_ID_FIELD_NUMBER: _ClassVar[int]
    SPAN_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    ANOMALY_FIELD_NUMBER: _ClassVar[int]
    ERROR_STATUS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    time_unix_micro: int
    worker: str
    host: str
    type: str
    message: str
    stack: str
    context: str
    trace_id: bytes
    span_id: bytes
    request_ids: _containers.RepeatedScalarFieldContainer[str]
    anomaly: Anomaly
    error_status: ErrorStatus
    count: int
    tensor: str
    def __init__(self, time_unix_micro: _Optional[int] = ..., worker: _Optional[str] = ..., host: _Optional[str] = ..., type: _Optional[str] = ..., message: _Optional[str] = ..., stack: _Optional[str] = ..., context: _Optional[str] = ..., trace_id: _Optional[bytes] = ..., span_id: _Optional[bytes] = ..., request_ids: _Optional[_Iterable[str]] = ..., anomaly: _Optional[_Union[Anomaly, _Mapping]] = ..., error_status: _Optional[_Union[ErrorStatus, _Mapping]] = ..., count: _Optional[int] = ..., tensor: _Optional[str] = ...) -> None: ...

class ErrorStatus(_message.Message):
    __slots__ = ("code", "description", "file", "line", "function", "node_index", "node_name", "operator", "input_name", "function_stack")
    CODE_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    NODE_INDEX_FIELD_NUMBER: _ClassVar[int]
    NODE_NAME_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    INPUT_NAME_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_STACK_FIELD_NUMBER: _ClassVar[int]
    code: str
    description: str
    file: str
    line: int
    function: str
    node_index: int
    node_name: str
    operator: str
    input_name: str
    function_stack: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, code: _Optional[str] = ..., description: _Optional[str] = ..., file: _Optional[str] = ..., line: _Optional[int] = ..., function: _Optional[str] = ..., node_index: _Optional[int] = ..., node_name: _Optional[str] = ..., operator: _Optional[str] = ..., input_name: _Optional[str] = ..., function_stack: _Optional[_Iterable[str]] = ...) -> None: ...

class Anomaly(_message.Message):
    __slots__ = ("kind", "model", "version", "tensor", "block", "limit", "rows", "attributed", "statistics", "preceding")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTED_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    PRECEDING_FIELD_NUMBER: _ClassVar[int]
    kind: str
    model: str
    version: str
    tensor: str
    block: str
    limit: float
    rows: _containers.RepeatedScalarFieldContainer[int]
    attributed: bool
    statistics: TensorSummary
    preceding: _containers.RepeatedCompositeFieldContainer[TensorSummary]
    def __init__(self, kind: _Optional[str] = ..., model: _Optional[str] = ..., version: _Optional[str] = ..., tensor: _Optional[str] = ..., block: _Optional[str] = ..., limit: _Optional[float] = ..., rows: _Optional[_Iterable[int]] = ..., attributed: bool = ..., statistics: _Optional[_Union[TensorSummary, _Mapping]] = ..., preceding: _Optional[_Iterable[_Union[TensorSummary, _Mapping]]] = ...) -> None: ...

class TensorSummary(_message.Message):
    __slots__ = ("name", "dtype", "shape", "device", "min", "max", "mean", "l2norm", "absmax", "count", "nan", "posinf", "neginf", "zeros", "padding_nonfinite")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    L2NORM_FIELD_NUMBER: _ClassVar[int]
    ABSMAX_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    NAN_FIELD_NUMBER: _ClassVar[int]
    POSINF_FIELD_NUMBER: _ClassVar[int]
    NEGINF_FIELD_NUMBER: _ClassVar[int]
    ZEROS_FIELD_NUMBER: _ClassVar[int]
    PADDING_NONFINITE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    device: str
    min: float
    max: float
    mean: float
    l2norm: float
    absmax: float
    count: int
    nan: int
    posinf: int
    neginf: int
    zeros: int
    padding_nonfinite: int
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., device: _Optional[str] = ..., min: _Optional[float] = ..., max: _Optional[float] = ..., mean: _Optional[float] = ..., l2norm: _Optional[float] = ..., absmax: _Optional[float] = ..., count: _Optional[int] = ..., nan: _Optional[int] = ..., posinf: _Optional[int] = ..., neginf: _Optional[int] = ..., zeros: _Optional[int] = ..., padding_nonfinite: _Optional[int] = ...) -> None: ...

class KeptRelease(_message.Message):
    __slots__ = ("began_unix_milli", "members", "settings")
    class Member(_message.Message):
        __slots__ = ("worker", "seen_unix_milli", "heartbeat", "settings")
        WORKER_FIELD_NUMBER: _ClassVar[int]
        SEEN_UNIX_MILLI_FIELD_NUMBER: _ClassVar[int]
        HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
        SETTINGS_FIELD_NUMBER: _ClassVar[int]
        worker: Worker
        seen_unix_milli: int
        heartbeat: bytes
        settings: int
        def __init__(self, worker: _Optional[_Union[Worker, _Mapping]] = ..., seen_unix_milli: _Optional[int] = ..., heartbeat: _Optional[bytes] = ..., settings: _Optional[int] = ...) -> None: ...
    class Settings(_message.Message):
        __slots__ = ("values",)
        class ValuesEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        VALUES_FIELD_NUMBER: _ClassVar[int]
        values: _containers.ScalarMap[str, str]
        def __init__(self, values: _Optional[_Mapping[str, str]] = ...) -> None: ...
    BEGAN_UNIX_MILLI_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    began_unix_milli: int
    members: _containers.RepeatedCompositeFieldContainer[KeptRelease.Member]
    settings: _containers.RepeatedCompositeFieldContainer[KeptRelease.Settings]
    def __init__(self, began_unix_milli: _Optional[int] = ..., members: _Optional[_Iterable[_Union[KeptRelease.Member, _Mapping]]] = ..., settings: _Optional[_Iterable[_Union[KeptRelease.Settings, _Mapping]]] = ...) -> None: ...
