"""Every attribute name on the wire: OpenTelemetry's where one exists, `tensortap.*` otherwise."""

# A worker's resource.
SERVICE_NAME = "service.name"
SERVICE_VERSION = "service.version"
SERVICE_INSTANCE_ID = "service.instance.id"
HOST_NAME = "host.name"
PROCESS_PID = "process.pid"
POD_NAME = "k8s.pod.name"
RANK = "tensortap.rank"
REPLICA = "tensortap.replica"  # shared by the workers that serve one copy of a model
ROLE = "tensortap.role"  # the worker's part in its replica: see replicas.py
GPU_ID = "hw.id"
GPU_MODEL = "hw.model"
GPU_DRIVER = "hw.driver_version"

# Events and log records.
CATEGORY = "tensortap.category"
REQUEST_ID = "tensortap.request.id"
MODEL_NAME = "tensortap.model.name"
MODEL_VERSION = "tensortap.model.version"
REQUESTED_MODEL = "gen_ai.request.model"  # read where MODEL_NAME is absent
EVENT_NAME = "event.name"  # read where a log record has no `event_name`
DEVICE_DURATION = "tensortap.device.duration_ns"  # of the GPU work in an event with device=True
UNFINISHED = "tensortap.unfinished"  # True on an event that was still open when its agent stopped
LOG_ID = "tensortap.log.id"  # the `logid` of an ONNX Runtime session or run
CODE_FILE = "code.file.path"
CODE_LINE = "code.line.number"
CODE_FUNCTION = "code.function.name"

# Errors.
EXCEPTION_EVENT = "exception"
EXCEPTION_TYPE = "exception.type"
EXCEPTION_MESSAGE = "exception.message"
EXCEPTION_ESCAPED = "exception.escaped"
EXCEPTION_STACKTRACE = "exception.stacktrace"
ERROR_TYPE = "error.type"
# True on a span, span event or log record that shows a failure which another record reports.
# The collector stores it and does not count it, so one failure counts once without shared state.
ERROR_ECHO = "tensortap.error.echo"
ERROR_UNCAUGHT = "tensortap.error.uncaught"  # where nothing caught it: main, thread or asyncio
THREAD = "thread.name"
# A record that stands for repeats which the agent folded: how many occurrences it counts as, and
# the first one's Unix nanoseconds. Its own time is the last one's.
ERROR_COUNT = "tensortap.error.count"
ERROR_FIRST_TIME = "tensortap.error.first_time_unix_nano"
# One error record can name many requests, as an array in REQUEST_ID. With an ERROR_COUNT of 0 it
# counts no failure, and only adds its requests to the issue.
ERROR_MAX_REQUESTS = 4096  # in one record
# An array beside the request ids: each one's own trace id in hex, or "" for the record's trace.
ERROR_TRACE_IDS = "tensortap.error.trace_ids"
ERROR_REQUESTS_DROPPED = "tensortap.error.requests_dropped"  # more that failed, and are not named
LAST_STEPS = "tensortap.last_steps"  # bytes: a LastSteps of stored.proto

# An error record can choose its issue: a string or an array, which replaces the computed grouping.
FINGERPRINT = "tensortap.fingerprint"
# With a fingerprint: one of issue_kinds.VERDICTS. The body is then the title.
ISSUE_KIND = "tensortap.issue.kind"
# The parameter or layer that a record of kind weights, canary or divergence blames.
ISSUE_TENSOR = "tensortap.issue.tensor"

# A Status, on the log record or exception event that reports it. Only the code is always there.
STATUS_CODE = "tensortap.status.code"  # its name, such as UNSUPPORTED_NODE
STATUS_DESCRIPTION = "tensortap.status.description"
STATUS_FILE = "tensortap.status.file"
STATUS_LINE = "tensortap.status.line"
STATUS_FUNCTION = "tensortap.status.function"
STATUS_NODE_INDEX = "tensortap.status.node.index"
STATUS_NODE_NAME = "tensortap.status.node.name"
STATUS_OPERATOR = "tensortap.status.operator"
STATUS_INPUT_NAME = "tensortap.status.input.name"
STATUS_FUNCTION_STACK = "tensortap.status.function_stack"  # array of strings

# An engine's step.
STEP_REQUESTS = "tensortap.step.requests"
STEP_TOKENS = "tensortap.step.tokens"
STEP_NEW_REQUEST_IDS = "tensortap.step.new_request_ids"  # array: those whose first step this is
STEP_PHASE = "tensortap.step.phase"  # prefill, decode or mixed
STEP_QUEUED = "tensortap.step.queued"  # the sequences that wait for a place in a batch
STEP_KV_CACHE_USAGE = "tensortap.step.kv_cache_usage"  # from 0 to 1

# An engine's request. Its other figures have `gen_ai.*` names; see request_records.py.
REQUEST_PREEMPTIONS = "tensortap.request.preemptions"
# True if its record is sent too and says all that the span does, so only that need be indexed.
REQUEST_RECORDED = "tensortap.request.recorded"

# A `tensor.stats` span. It also carries the model's name and version.
TENSOR_STATS_SPAN = "tensor.stats"
STEPS = "tensortap.steps"  # how many steps a window summarises
STEP_KIND = "tensortap.step.kind"  # of the steps behind TENSOR_TYPICAL_RMS, such as decode

# Its events: one per tensor, in execution order, named after the tensor.
# A statistic that was not chosen, or that has no finite element to cover, is absent.
TENSOR_NAME = "tensortap.tensor.name"
TENSOR_DTYPE = "tensortap.tensor.dtype"
TENSOR_SHAPE = "tensortap.tensor.shape"  # array of integers
TENSOR_DEVICE = "tensortap.tensor.device"
# The median rms in steps of one kind. Unlike the window's totals, it is fit to be compared.
TENSOR_TYPICAL_RMS = "tensortap.tensor.typical_rms"
TENSOR_STATISTICS = {
    name: f"tensortap.tensor.{name}"
    for name in (
        "min",
        "max",
        "mean",
        "l2norm",  # in a window: the root mean square of the probes' norms
        "absmax",
        "count",
        "nan",
        "posinf",
        "neginf",
        "zeros",
        "padding_nonfinite",
    )
}

# A `tensor.stats` span with ANOMALY_KIND is one occurrence of a tensor issue; without it, it is
# a healthy summary, whatever its counts. Its status is an error whose message is a readable title.
# Its last event is the blamed tensor, and the others are the layers that ran before it.
ANOMALY_KIND = "tensortap.anomaly.kind"  # nan, inf, explosion, zeros or overflow
ANOMALY_TENSOR = "tensortap.anomaly.tensor"  # such as transformer.h.3.mlp.c_fc
# The enclosing block, such as transformer.h.3. Issues group by model and block, so that the step
# which first sees a bad block and the later steps which name its leaf make one issue.
ANOMALY_BLOCK = "tensortap.anomaly.block"
OUTPUT_BLOCK = "output"  # the block, and the tensor's name, for what the model itself returns
INPUT_BLOCK = "input"  # the block, and the first name, of the arguments of a model's call
INPUT_OF = "the input of "  # before a module's name, for the tensor that it was handed
ANOMALY_LIMIT = "tensortap.anomaly.limit"  # the magnitude that was exceeded
ANOMALY_ROWS = "tensortap.anomaly.rows"  # array of integers
ANOMALY_REQUEST_IDS = "tensortap.anomaly.request_ids"  # array of strings
# False when rows could not be matched to requests, so the ids are all of the step's.
ANOMALY_ATTRIBUTED = "tensortap.anomaly.attributed"
# A child of an anomaly that names several requests, with an event for each: Jaeger cannot search
# within an array.
ANOMALY_REQUESTS_SPAN = "tensor.requests"

# The span event that mirrors a log record from warning up. It is named after the message.
LOG_SEVERITY = "tensortap.log.severity"  # WARNING, ERROR or FATAL

# Spans read from a PyTorch or ONNX Runtime profile. The first three are on the span above them all.
PROFILE_RUNTIME = "tensortap.profile.runtime"  # pytorch or onnxruntime
PROFILE_DROPPED = "tensortap.profile.dropped"  # how many spans a bound cut
PROFILE_TIMED_OUT = "tensortap.profile.timed_out"  # a capture ended before its block did
PROFILE_KIND = "tensortap.profile.kind"  # such as operator, kernel, memcpy or memset
THREAD_ID = "thread.id"
PROFILE_DETAILS = {
    name: f"tensortap.profile.{name}"
    for name in (
        "operator",
        "provider",
        "node_index",
        "input_shapes",
        "input_types",
        "output_shapes",
        "bytes",
        "device",
        "stream",
        "grid",
        "block",
        "registers",
        "shared_memory",
        "occupancy",
        "collective",
    )
}

# A `model.load` span, and the events of a `model.inventory` span.
MODEL_PATH = "tensortap.model.path"
MODEL_PROVIDERS = "tensortap.model.providers"  # array: execution providers, or a module's devices
MODEL_OUTPUTS = "tensortap.model.outputs"  # array of names
# All that a worker holds: an event for each model, at the time of its load. A worker sends one
# after each change, and repeats it this often while it holds any.
INVENTORY_SPAN = "model.inventory"
INVENTORY_SECONDS = 60

# A `requests.summary` span: a worker's records of many requests. See request_records.py.
REQUESTS_SPAN = "requests.summary"
REQUESTS_IDS = "tensortap.requests.ids"  # array of strings
REQUESTS_ROWS = "tensortap.requests.rows"  # bytes: a packed row for each id
REQUESTS_LABELS = "tensortap.requests.labels"  # array of the strings to which rows refer
REQUESTS_STALLS = "tensortap.requests.stalls"  # bytes: packed as stalls.py says
REQUESTS_DROPPED = "tensortap.requests.dropped"  # what a bound left out, between the span's times

# An `events.unsent` span: the events that sampling or an error storm left out, so that metrics
# stay exact. It has a span event for each event name and model, with the model's name.
UNSENT_SPAN = "events.unsent"
UNSENT_BUCKETS = "tensortap.unsent.buckets"  # array: how many fell in each of DURATION_BOUNDS
UNSENT_DURATION = "tensortap.unsent.duration_ns"  # their sum
UNSENT_FAILED = "tensortap.unsent.failed"
# Inclusive upper bounds in nanoseconds; a last bucket has none. Stored, so they never change.
DURATION_BOUNDS = (
    10_000,
    *(step * 10**power for power in range(4, 9) for step in (10, 25, 50)),
    *(seconds * 10**9 for seconds in (10, 30, 60)),
)
