from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Heartbeat(_message.Message):
    __slots__ = ("resource", "sequence", "started_unix_micro", "goodbye", "steps", "models", "counters", "dropped", "spool_bytes", "gpus", "settings", "relay", "crashed", "checks", "stuck", "configuration", "hang", "standstill")
    class CountersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    STARTED_UNIX_MICRO_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    SPOOL_BYTES_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    RELAY_FIELD_NUMBER: _ClassVar[int]
    CRASHED_FIELD_NUMBER: _ClassVar[int]
    CHECKS_FIELD_NUMBER: _ClassVar[int]
    STUCK_FIELD_NUMBER: _ClassVar[int]
    CONFIGURATION_FIELD_NUMBER: _ClassVar[int]
    HANG_FIELD_NUMBER: _ClassVar[int]
    STANDSTILL_FIELD_NUMBER: _ClassVar[int]
    resource: bytes
    sequence: int
    started_unix_micro: int
    goodbye: bool
    steps: int
    models: _containers.RepeatedCompositeFieldContainer[Model]
    counters: _containers.ScalarMap[str, int]
    dropped: int
    spool_bytes: int
    gpus: _containers.RepeatedCompositeFieldContainer[Gpu]
    settings: _containers.RepeatedScalarFieldContainer[str]
    relay: str
    crashed: bool
    checks: _containers.RepeatedCompositeFieldContainer[Check]
    stuck: bool
    configuration: Configuration
    hang: Hang
    standstill: Position
    def __init__(self, resource: _Optional[bytes] = ..., sequence: _Optional[int] = ..., started_unix_micro: _Optional[int] = ..., goodbye: bool = ..., steps: _Optional[int] = ..., models: _Optional[_Iterable[_Union[Model, _Mapping]]] = ..., counters: _Optional[_Mapping[str, int]] = ..., dropped: _Optional[int] = ..., spool_bytes: _Optional[int] = ..., gpus: _Optional[_Iterable[_Union[Gpu, _Mapping]]] = ..., settings: _Optional[_Iterable[str]] = ..., relay: _Optional[str] = ..., crashed: bool = ..., checks: _Optional[_Iterable[_Union[Check, _Mapping]]] = ..., stuck: bool = ..., configuration: _Optional[_Union[Configuration, _Mapping]] = ..., hang: _Optional[_Union[Hang, _Mapping]] = ..., standstill: _Optional[_Union[Position, _Mapping]] = ...) -> None: ...

class Position(_message.Message):
    __slots__ = ("model", "version", "steps", "state", "millis", "stack", "request_ids", "holds_gil", "compiling")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        BETWEEN_STEPS: _ClassVar[Position.State]
        IN_STEP: _ClassVar[Position.State]
        ON_DEVICE: _ClassVar[Position.State]
    BETWEEN_STEPS: Position.State
    IN_STEP: Position.State
    ON_DEVICE: Position.State
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    MILLIS_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    HOLDS_GIL_FIELD_NUMBER: _ClassVar[int]
    COMPILING_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: str
    steps: int
    state: Position.State
    millis: int
    stack: str
    request_ids: _containers.RepeatedScalarFieldContainer[str]
    holds_gil: bool
    compiling: bool
    def __init__(self, model: _Optional[str] = ..., version: _Optional[str] = ..., steps: _Optional[int] = ..., state: _Optional[_Union[Position.State, str]] = ..., millis: _Optional[int] = ..., stack: _Optional[str] = ..., request_ids: _Optional[_Iterable[str]] = ..., holds_gil: bool = ..., compiling: bool = ...) -> None: ...

class Hang(_message.Message):
    __slots__ = ("position", "noticed_unix_micro", "age_millis", "ended_age_millis", "usual_seconds", "reported", "trace_id", "span_id", "last_steps")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    NOTICED_UNIX_MICRO_FIELD_NUMBER: _ClassVar[int]
    AGE_MILLIS_FIELD_NUMBER: _ClassVar[int]
    ENDED_AGE_MILLIS_FIELD_NUMBER: _ClassVar[int]
    USUAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REPORTED_FIELD_NUMBER: _ClassVar[int]
    TRACE_ID_FIELD_NUMBER: _ClassVar[int]
    SPAN_ID_FIELD_NUMBER: _ClassVar[int]
    LAST_STEPS_FIELD_NUMBER: _ClassVar[int]
    position: Position
    noticed_unix_micro: int
    age_millis: int
    ended_age_millis: int
    usual_seconds: float
    reported: bool
    trace_id: bytes
    span_id: bytes
    last_steps: bytes
    def __init__(self, position: _Optional[_Union[Position, _Mapping]] = ..., noticed_unix_micro: _Optional[int] = ..., age_millis: _Optional[int] = ..., ended_age_millis: _Optional[int] = ..., usual_seconds: _Optional[float] = ..., reported: bool = ..., trace_id: _Optional[bytes] = ..., span_id: _Optional[bytes] = ..., last_steps: _Optional[bytes] = ...) -> None: ...

class Check(_message.Message):
    __slots__ = ("name", "model", "state", "reason")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ON: _ClassVar[Check.State]
        OFF: _ClassVar[Check.State]
        PARTIAL: _ClassVar[Check.State]
        UNAVAILABLE: _ClassVar[Check.State]
    ON: Check.State
    OFF: Check.State
    PARTIAL: Check.State
    UNAVAILABLE: Check.State
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    name: str
    model: str
    state: Check.State
    reason: str
    def __init__(self, name: _Optional[str] = ..., model: _Optional[str] = ..., state: _Optional[_Union[Check.State, str]] = ..., reason: _Optional[str] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("name", "version", "steps", "weights", "layers", "step_kind", "weights_age_millis", "canary", "outputs", "step_times", "configuration", "requests", "rank_group")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    STEP_KIND_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_AGE_MILLIS_FIELD_NUMBER: _ClassVar[int]
    CANARY_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    STEP_TIMES_FIELD_NUMBER: _ClassVar[int]
    CONFIGURATION_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    RANK_GROUP_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    steps: int
    weights: Weights
    layers: _containers.RepeatedCompositeFieldContainer[Layer]
    step_kind: str
    weights_age_millis: int
    canary: Canary
    outputs: Outputs
    step_times: StepTimes
    configuration: Configuration
    requests: RequestCounts
    rank_group: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ..., steps: _Optional[int] = ..., weights: _Optional[_Union[Weights, _Mapping]] = ..., layers: _Optional[_Iterable[_Union[Layer, _Mapping]]] = ..., step_kind: _Optional[str] = ..., weights_age_millis: _Optional[int] = ..., canary: _Optional[_Union[Canary, _Mapping]] = ..., outputs: _Optional[_Union[Outputs, _Mapping]] = ..., step_times: _Optional[_Union[StepTimes, _Mapping]] = ..., configuration: _Optional[_Union[Configuration, _Mapping]] = ..., requests: _Optional[_Union[RequestCounts, _Mapping]] = ..., rank_group: _Optional[_Iterable[int]] = ...) -> None: ...

class RequestCounts(_message.Message):
    __slots__ = ("ended", "failed", "recent", "recent_failed")
    ENDED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    RECENT_FIELD_NUMBER: _ClassVar[int]
    RECENT_FAILED_FIELD_NUMBER: _ClassVar[int]
    ended: int
    failed: int
    recent: int
    recent_failed: int
    def __init__(self, ended: _Optional[int] = ..., failed: _Optional[int] = ..., recent: _Optional[int] = ..., recent_failed: _Optional[int] = ...) -> None: ...

class Configuration(_message.Message):
    __slots__ = ("digest", "settings")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    digest: int
    settings: _containers.ScalarMap[str, str]
    def __init__(self, digest: _Optional[int] = ..., settings: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Weights(_message.Message):
    __slots__ = ("layout", "shard", "revision", "digest", "parameters", "updating", "bytes")
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    UPDATING_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    layout: int
    shard: str
    revision: str
    digest: int
    parameters: _containers.RepeatedCompositeFieldContainer[Parameter]
    updating: bool
    bytes: int
    def __init__(self, layout: _Optional[int] = ..., shard: _Optional[str] = ..., revision: _Optional[str] = ..., digest: _Optional[int] = ..., parameters: _Optional[_Iterable[_Union[Parameter, _Mapping]]] = ..., updating: bool = ..., bytes: _Optional[int] = ...) -> None: ...

class Parameter(_message.Message):
    __slots__ = ("name", "checksum", "buffer_form")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FORM_FIELD_NUMBER: _ClassVar[int]
    name: str
    checksum: int
    buffer_form: int
    def __init__(self, name: _Optional[str] = ..., checksum: _Optional[int] = ..., buffer_form: _Optional[int] = ...) -> None: ...

class Layer(_message.Message):
    __slots__ = ("name", "rms")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RMS_FIELD_NUMBER: _ClassVar[int]
    name: str
    rms: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, name: _Optional[str] = ..., rms: _Optional[_Iterable[float]] = ...) -> None: ...

class Outputs(_message.Message):
    __slots__ = ("recent", "earlier", "examples", "answers", "cut_off", "entropy_sum", "entropy_samples", "drafted_tokens", "accepted_tokens")
    RECENT_FIELD_NUMBER: _ClassVar[int]
    EARLIER_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    CUT_OFF_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_SUM_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    recent: _containers.RepeatedCompositeFieldContainer[AnswerCounts]
    earlier: _containers.RepeatedCompositeFieldContainer[AnswerCounts]
    examples: _containers.RepeatedScalarFieldContainer[str]
    answers: int
    cut_off: int
    entropy_sum: float
    entropy_samples: int
    drafted_tokens: int
    accepted_tokens: int
    def __init__(self, recent: _Optional[_Iterable[_Union[AnswerCounts, _Mapping]]] = ..., earlier: _Optional[_Iterable[_Union[AnswerCounts, _Mapping]]] = ..., examples: _Optional[_Iterable[str]] = ..., answers: _Optional[int] = ..., cut_off: _Optional[int] = ..., entropy_sum: _Optional[float] = ..., entropy_samples: _Optional[int] = ..., drafted_tokens: _Optional[int] = ..., accepted_tokens: _Optional[int] = ...) -> None: ...

class AnswerCounts(_message.Message):
    __slots__ = ("decoding", "judged", "looped", "collapsed", "garbled")
    class Decoding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[AnswerCounts.Decoding]
        GREEDY: _ClassVar[AnswerCounts.Decoding]
        SAMPLED: _ClassVar[AnswerCounts.Decoding]
    UNKNOWN: AnswerCounts.Decoding
    GREEDY: AnswerCounts.Decoding
    SAMPLED: AnswerCounts.Decoding
    DECODING_FIELD_NUMBER: _ClassVar[int]
    JUDGED_FIELD_NUMBER: _ClassVar[int]
    LOOPED_FIELD_NUMBER: _ClassVar[int]
    COLLAPSED_FIELD_NUMBER: _ClassVar[int]
    GARBLED_FIELD_NUMBER: _ClassVar[int]
    decoding: AnswerCounts.Decoding
    judged: int
    looped: int
    collapsed: int
    garbled: int
    def __init__(self, decoding: _Optional[_Union[AnswerCounts.Decoding, str]] = ..., judged: _Optional[int] = ..., looped: _Optional[int] = ..., collapsed: _Optional[int] = ..., garbled: _Optional[int] = ...) -> None: ...

class StepTimes(_message.Message):
    __slots__ = ("hardware", "recent", "past", "stacks", "stack_samples")
    HARDWARE_FIELD_NUMBER: _ClassVar[int]
    RECENT_FIELD_NUMBER: _ClassVar[int]
    PAST_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    STACK_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    hardware: str
    recent: _containers.RepeatedCompositeFieldContainer[StepWindow]
    past: _containers.RepeatedCompositeFieldContainer[StepWindow]
    stacks: _containers.RepeatedCompositeFieldContainer[Stack]
    stack_samples: int
    def __init__(self, hardware: _Optional[str] = ..., recent: _Optional[_Iterable[_Union[StepWindow, _Mapping]]] = ..., past: _Optional[_Iterable[_Union[StepWindow, _Mapping]]] = ..., stacks: _Optional[_Iterable[_Union[Stack, _Mapping]]] = ..., stack_samples: _Optional[int] = ...) -> None: ...

class StepWindow(_message.Message):
    __slots__ = ("age_millis", "millis", "buckets", "other_steps", "stalls", "examined_seconds", "preemptions", "waits")
    AGE_MILLIS_FIELD_NUMBER: _ClassVar[int]
    MILLIS_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    OTHER_STEPS_FIELD_NUMBER: _ClassVar[int]
    STALLS_FIELD_NUMBER: _ClassVar[int]
    EXAMINED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    WAITS_FIELD_NUMBER: _ClassVar[int]
    age_millis: int
    millis: int
    buckets: _containers.RepeatedCompositeFieldContainer[StepBucket]
    other_steps: int
    stalls: _containers.RepeatedCompositeFieldContainer[Stall]
    examined_seconds: float
    preemptions: int
    waits: StepWaits
    def __init__(self, age_millis: _Optional[int] = ..., millis: _Optional[int] = ..., buckets: _Optional[_Iterable[_Union[StepBucket, _Mapping]]] = ..., other_steps: _Optional[int] = ..., stalls: _Optional[_Iterable[_Union[Stall, _Mapping]]] = ..., examined_seconds: _Optional[float] = ..., preemptions: _Optional[int] = ..., waits: _Optional[_Union[StepWaits, _Mapping]] = ...) -> None: ...

class StepWaits(_message.Message):
    __slots__ = ("steps", "stretch", "squares")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STRETCH_FIELD_NUMBER: _ClassVar[int]
    SQUARES_FIELD_NUMBER: _ClassVar[int]
    steps: int
    stretch: float
    squares: float
    def __init__(self, steps: _Optional[int] = ..., stretch: _Optional[float] = ..., squares: _Optional[float] = ...) -> None: ...

class Stall(_message.Message):
    __slots__ = ("cause", "seconds", "log_seconds")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    cause: str
    seconds: float
    log_seconds: float
    def __init__(self, cause: _Optional[str] = ..., seconds: _Optional[float] = ..., log_seconds: _Optional[float] = ...) -> None: ...

class Stack(_message.Message):
    __slots__ = ("frames", "samples", "gil_holder")
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    GIL_HOLDER_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedScalarFieldContainer[str]
    samples: int
    gil_holder: str
    def __init__(self, frames: _Optional[_Iterable[str]] = ..., samples: _Optional[int] = ..., gil_holder: _Optional[str] = ...) -> None: ...

class StepBucket(_message.Message):
    __slots__ = ("phase", "on_device", "from_shape", "ranges", "tokens", "sequences", "context", "attended", "steps", "graph_steps", "eager_steps", "typical_seconds", "spread", "mean_seconds")
    PHASE_FIELD_NUMBER: _ClassVar[int]
    ON_DEVICE_FIELD_NUMBER: _ClassVar[int]
    FROM_SHAPE_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    ATTENDED_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_STEPS_FIELD_NUMBER: _ClassVar[int]
    EAGER_STEPS_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    MEAN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    phase: str
    on_device: bool
    from_shape: bool
    ranges: bytes
    tokens: float
    sequences: float
    context: float
    attended: float
    steps: int
    graph_steps: int
    eager_steps: int
    typical_seconds: float
    spread: float
    mean_seconds: float
    def __init__(self, phase: _Optional[str] = ..., on_device: bool = ..., from_shape: bool = ..., ranges: _Optional[bytes] = ..., tokens: _Optional[float] = ..., sequences: _Optional[float] = ..., context: _Optional[float] = ..., attended: _Optional[float] = ..., steps: _Optional[int] = ..., graph_steps: _Optional[int] = ..., eager_steps: _Optional[int] = ..., typical_seconds: _Optional[float] = ..., spread: _Optional[float] = ..., mean_seconds: _Optional[float] = ...) -> None: ...

class Canary(_message.Message):
    __slots__ = ("input", "dtype", "vocabulary", "runs", "routed")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    ROUTED_FIELD_NUMBER: _ClassVar[int]
    input: int
    dtype: str
    vocabulary: int
    runs: _containers.RepeatedCompositeFieldContainer[CanaryRun]
    routed: bool
    def __init__(self, input: _Optional[int] = ..., dtype: _Optional[str] = ..., vocabulary: _Optional[int] = ..., runs: _Optional[_Iterable[_Union[CanaryRun, _Mapping]]] = ..., routed: bool = ...) -> None: ...

class CanaryRun(_message.Message):
    __slots__ = ("number", "age_millis", "same", "layers", "sketches", "rows", "log_probabilities", "loss")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    AGE_MILLIS_FIELD_NUMBER: _ClassVar[int]
    SAME_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    SKETCHES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    LOG_PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    number: int
    age_millis: int
    same: bool
    layers: _containers.RepeatedScalarFieldContainer[str]
    sketches: bytes
    rows: int
    log_probabilities: _containers.RepeatedScalarFieldContainer[float]
    loss: float
    def __init__(self, number: _Optional[int] = ..., age_millis: _Optional[int] = ..., same: bool = ..., layers: _Optional[_Iterable[str]] = ..., sketches: _Optional[bytes] = ..., rows: _Optional[int] = ..., log_probabilities: _Optional[_Iterable[float]] = ..., loss: _Optional[float] = ...) -> None: ...

class Gpu(_message.Message):
    __slots__ = ("uuid", "model", "memory_used_bytes", "memory_total_bytes", "temperature_celsius", "ecc_corrected", "ecc_uncorrected", "xids", "index", "readings", "usual", "processes")
    UUID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_CELSIUS_FIELD_NUMBER: _ClassVar[int]
    ECC_CORRECTED_FIELD_NUMBER: _ClassVar[int]
    ECC_UNCORRECTED_FIELD_NUMBER: _ClassVar[int]
    XIDS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    READINGS_FIELD_NUMBER: _ClassVar[int]
    USUAL_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    uuid: str
    model: str
    memory_used_bytes: int
    memory_total_bytes: int
    temperature_celsius: int
    ecc_corrected: int
    ecc_uncorrected: int
    xids: _containers.RepeatedCompositeFieldContainer[Xid]
    index: int
    readings: _containers.RepeatedCompositeFieldContainer[GpuReading]
    usual: GpuReading
    processes: _containers.RepeatedCompositeFieldContainer[GpuProcess]
    def __init__(self, uuid: _Optional[str] = ..., model: _Optional[str] = ..., memory_used_bytes: _Optional[int] = ..., memory_total_bytes: _Optional[int] = ..., temperature_celsius: _Optional[int] = ..., ecc_corrected: _Optional[int] = ..., ecc_uncorrected: _Optional[int] = ..., xids: _Optional[_Iterable[_Union[Xid, _Mapping]]] = ..., index: _Optional[int] = ..., readings: _Optional[_Iterable[_Union[GpuReading, _Mapping]]] = ..., usual: _Optional[_Union[GpuReading, _Mapping]] = ..., processes: _Optional[_Iterable[_Union[GpuProcess, _Mapping]]] = ...) -> None: ...

class GpuProcess(_message.Message):
    __slots__ = ("pid", "used_bytes")
    PID_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    pid: int
    used_bytes: int
    def __init__(self, pid: _Optional[int] = ..., used_bytes: _Optional[int] = ...) -> None: ...

class GpuReading(_message.Message):
    __slots__ = ("utilization_percent", "throttle_reasons", "sm_clock_mhz", "memory_clock_mhz", "power_watts", "power_limit_watts", "pcie_generation", "pcie_width", "pcie_replays", "nvlinks", "nvlink_errors")
    UTILIZATION_PERCENT_FIELD_NUMBER: _ClassVar[int]
    THROTTLE_REASONS_FIELD_NUMBER: _ClassVar[int]
    SM_CLOCK_MHZ_FIELD_NUMBER: _ClassVar[int]
    MEMORY_CLOCK_MHZ_FIELD_NUMBER: _ClassVar[int]
    POWER_WATTS_FIELD_NUMBER: _ClassVar[int]
    POWER_LIMIT_WATTS_FIELD_NUMBER: _ClassVar[int]
    PCIE_GENERATION_FIELD_NUMBER: _ClassVar[int]
    PCIE_WIDTH_FIELD_NUMBER: _ClassVar[int]
    PCIE_REPLAYS_FIELD_NUMBER: _ClassVar[int]
    NVLINKS_FIELD_NUMBER: _ClassVar[int]
    NVLINK_ERRORS_FIELD_NUMBER: _ClassVar[int]
    utilization_percent: int
    throttle_reasons: int
    sm_clock_mhz: int
    memory_clock_mhz: int
    power_watts: int
    power_limit_watts: int
    pcie_generation: int
    pcie_width: int
    pcie_replays: int
    nvlinks: int
    nvlink_errors: int
    def __init__(self, utilization_percent: _Optional[int] = ..., throttle_reasons: _Optional[int] = ..., sm_clock_mhz: _Optional[int] = ..., memory_clock_mhz: _Optional[int] = ..., power_watts: _Optional[int] = ..., power_limit_watts: _Optional[int] = ..., pcie_generation: _Optional[int] = ..., pcie_width: _Optional[int] = ..., pcie_replays: _Optional[int] = ..., nvlinks: _Optional[int] = ..., nvlink_errors: _Optional[int] = ...) -> None: ...

class Xid(_message.Message):
    __slots__ = ("code", "time_unix_micro")
    CODE_FIELD_NUMBER: _ClassVar[int]
    TIME_UNIX_MICRO_FIELD_NUMBER: _ClassVar[int]
    code: int
    time_unix_micro: int
    def __init__(self, code: _Optional[int] = ..., time_unix_micro: _Optional[int] = ...) -> None: ...

class HeartbeatReply(_message.Message):
    __slots__ = ("interval_millis", "settings", "wanted_digests", "compares_ranks")
    INTERVAL_MILLIS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    WANTED_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    COMPARES_RANKS_FIELD_NUMBER: _ClassVar[int]
    interval_millis: int
    settings: _containers.RepeatedCompositeFieldContainer[Setting]
    wanted_digests: _containers.RepeatedScalarFieldContainer[int]
    compares_ranks: bool
    def __init__(self, interval_millis: _Optional[int] = ..., settings: _Optional[_Iterable[_Union[Setting, _Mapping]]] = ..., wanted_digests: _Optional[_Iterable[int]] = ..., compares_ranks: bool = ...) -> None: ...

class Setting(_message.Message):
    __slots__ = ("id", "remaining_millis", "model", "log_level", "sample_ratio", "probe_depth", "profile_steps")
    ID_FIELD_NUMBER: _ClassVar[int]
    REMAINING_MILLIS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LOG_LEVEL_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_RATIO_FIELD_NUMBER: _ClassVar[int]
    PROBE_DEPTH_FIELD_NUMBER: _ClassVar[int]
    PROFILE_STEPS_FIELD_NUMBER: _ClassVar[int]
    id: str
    remaining_millis: int
    model: str
    log_level: LogLevel
    sample_ratio: float
    probe_depth: str
    profile_steps: int
    def __init__(self, id: _Optional[str] = ..., remaining_millis: _Optional[int] = ..., model: _Optional[str] = ..., log_level: _Optional[_Union[LogLevel, _Mapping]] = ..., sample_ratio: _Optional[float] = ..., probe_depth: _Optional[str] = ..., profile_steps: _Optional[int] = ...) -> None: ...

class LogLevel(_message.Message):
    __slots__ = ("pattern", "level")
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    pattern: str
    level: str
    def __init__(self, pattern: _Optional[str] = ..., level: _Optional[str] = ...) -> None: ...
