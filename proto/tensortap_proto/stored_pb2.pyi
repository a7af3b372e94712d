from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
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
    __slots__ = ("time_unix_micro", "worker", "host", "type", "message", "stack", "context", "trace_id", "span_id", "request_ids", "anomaly", "error_status", "count", "tensor", "sender", "model_version", "model", "last_steps")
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
    SENDER_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LAST_STEPS_FIELD_NUMBER: _ClassVar[int]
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
    sender: Worker
    model_version: str
    model: str
    last_steps: LastSteps
    def __init__(self, time_unix_micro: _Optional[int] = ..., worker: _Optional[str] = ..., host: _Optional[str] = ..., type: _Optional[str] = ..., message: _Optional[str] = ..., stack: _Optional[str] = ..., context: _Optional[str] = ..., trace_id: _Optional[bytes] = ..., span_id: _Optional[bytes] = ..., request_ids: _Optional[_Iterable[str]] = ..., anomaly: _Optional[_Union[Anomaly, _Mapping]] = ..., error_status: _Optional[_Union[ErrorStatus, _Mapping]] = ..., count: _Optional[int] = ..., tensor: _Optional[str] = ..., sender: _Optional[_Union[Worker, _Mapping]] = ..., model_version: _Optional[str] = ..., model: _Optional[str] = ..., last_steps: _Optional[_Union[LastSteps, _Mapping]] = ...) -> None: ...

class LastSteps(_message.Message):
    __slots__ = ("steps", "marks", "out_of_memory")
    class Mark(_message.Message):
        __slots__ = ("time_unix_micro", "host_bytes", "gpu_bytes", "largest")
        TIME_UNIX_MICRO_FIELD_NUMBER: _ClassVar[int]
        HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
        GPU_BYTES_FIELD_NUMBER: _ClassVar[int]
        LARGEST_FIELD_NUMBER: _ClassVar[int]
        time_unix_micro: int
        host_bytes: int
        gpu_bytes: int
        largest: int
        def __init__(self, time_unix_micro: _Optional[int] = ..., host_bytes: _Optional[int] = ..., gpu_bytes: _Optional[int] = ..., largest: _Optional[int] = ...) -> None: ...
    STEPS_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_MEMORY_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedCompositeFieldContainer[LastStep]
    marks: _containers.RepeatedCompositeFieldContainer[LastSteps.Mark]
    out_of_memory: OutOfMemory
    def __init__(self, steps: _Optional[_Iterable[_Union[LastStep, _Mapping]]] = ..., marks: _Optional[_Iterable[_Union[LastSteps.Mark, _Mapping]]] = ..., out_of_memory: _Optional[_Union[OutOfMemory, _Mapping]] = ...) -> None: ...

class LastStep(_message.Message):
    __slots__ = ("request_ids", "model", "state", "start_unix_micro", "micros", "phase", "shape", "load", "sequences", "context", "queued", "kv_cache_usage", "requests", "host_bytes", "gpu_bytes", "earlier_steps", "largest_earlier")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[LastStep.State]
        OPEN: _ClassVar[LastStep.State]
        ENDED: _ClassVar[LastStep.State]
        FAILED: _ClassVar[LastStep.State]
    UNKNOWN: LastStep.State
    OPEN: LastStep.State
    ENDED: LastStep.State
    FAILED: LastStep.State
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    START_UNIX_MICRO_FIELD_NUMBER: _ClassVar[int]
    MICROS_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_USAGE_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    GPU_BYTES_FIELD_NUMBER: _ClassVar[int]
    EARLIER_STEPS_FIELD_NUMBER: _ClassVar[int]
    LARGEST_EARLIER_FIELD_NUMBER: _ClassVar[int]
    request_ids: _containers.RepeatedScalarFieldContainer[str]
    model: str
    state: LastStep.State
    start_unix_micro: int
    micros: int
    phase: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    load: int
    sequences: int
    context: int
    queued: int
    kv_cache_usage: float
    requests: int
    host_bytes: int
    gpu_bytes: int
    earlier_steps: int
    largest_earlier: int
    def __init__(self, request_ids: _Optional[_Iterable[str]] = ..., model: _Optional[str] = ..., state: _Optional[_Union[LastStep.State, str]] = ..., start_unix_micro: _Optional[int] = ..., micros: _Optional[int] = ..., phase: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., load: _Optional[int] = ..., sequences: _Optional[int] = ..., context: _Optional[int] = ..., queued: _Optional[int] = ..., kv_cache_usage: _Optional[float] = ..., requests: _Optional[int] = ..., host_bytes: _Optional[int] = ..., gpu_bytes: _Optional[int] = ..., earlier_steps: _Optional[int] = ..., largest_earlier: _Optional[int] = ...) -> None: ...

class OutOfMemory(_message.Message):
    __slots__ = ("source", "gpu", "gpu_processes", "requested_bytes", "capacity_bytes", "free_bytes", "allocated_bytes", "unused_bytes", "resident_bytes", "address_space_bytes", "address_limit_bytes", "cgroup_used_bytes", "cgroup_limit_bytes", "cgroup_oom_kills")
    class Source(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[OutOfMemory.Source]
        GPU: _ClassVar[OutOfMemory.Source]
        HOST: _ClassVar[OutOfMemory.Source]
        ARENA: _ClassVar[OutOfMemory.Source]
        KERNEL: _ClassVar[OutOfMemory.Source]
        KILLED_NEAR_LIMIT: _ClassVar[OutOfMemory.Source]
    UNKNOWN: OutOfMemory.Source
    GPU: OutOfMemory.Source
    HOST: OutOfMemory.Source
    ARENA: OutOfMemory.Source
    KERNEL: OutOfMemory.Source
    KILLED_NEAR_LIMIT: OutOfMemory.Source
    class Process(_message.Message):
        __slots__ = ("pid", "used_bytes", "own")
        PID_FIELD_NUMBER: _ClassVar[int]
        USED_BYTES_FIELD_NUMBER: _ClassVar[int]
        OWN_FIELD_NUMBER: _ClassVar[int]
        pid: int
        used_bytes: int
        own: bool
        def __init__(self, pid: _Optional[int] = ..., used_bytes: _Optional[int] = ..., own: bool = ...) -> None: ...
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    GPU_PROCESSES_FIELD_NUMBER: _ClassVar[int]
    REQUESTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ALLOCATED_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNUSED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_SPACE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    CGROUP_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CGROUP_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    CGROUP_OOM_KILLS_FIELD_NUMBER: _ClassVar[int]
    source: OutOfMemory.Source
    gpu: str
    gpu_processes: _containers.RepeatedCompositeFieldContainer[OutOfMemory.Process]
    requested_bytes: int
    capacity_bytes: int
    free_bytes: int
    allocated_bytes: int
    unused_bytes: int
    resident_bytes: int
    address_space_bytes: int
    address_limit_bytes: int
    cgroup_used_bytes: int
    cgroup_limit_bytes: int
    cgroup_oom_kills: int
    def __init__(self, source: _Optional[_Union[OutOfMemory.Source, str]] = ..., gpu: _Optional[str] = ..., gpu_processes: _Optional[_Iterable[_Union[OutOfMemory.Process, _Mapping]]] = ..., requested_bytes: _Optional[int] = ..., capacity_bytes: _Optional[int] = ..., free_bytes: _Optional[int] = ..., allocated_bytes: _Optional[int] = ..., unused_bytes: _Optional[int] = ..., resident_bytes: _Optional[int] = ..., address_space_bytes: _Optional[int] = ..., address_limit_bytes: _Optional[int] = ..., cgroup_used_bytes: _Optional[int] = ..., cgroup_limit_bytes: _Optional[int] = ..., cgroup_oom_kills: _Optional[int] = ...) -> None: ...

class LastMemory(_message.Message):
    __slots__ = ("figures", "cgroup_path", "cgroup_identity")
    FIGURES_FIELD_NUMBER: _ClassVar[int]
    CGROUP_PATH_FIELD_NUMBER: _ClassVar[int]
    CGROUP_IDENTITY_FIELD_NUMBER: _ClassVar[int]
    figures: OutOfMemory
    cgroup_path: str
    cgroup_identity: str
    def __init__(self, figures: _Optional[_Union[OutOfMemory, _Mapping]] = ..., cgroup_path: _Optional[str] = ..., cgroup_identity: _Optional[str] = ...) -> None: ...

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
