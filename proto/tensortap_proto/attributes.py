"""Every attribute name on the wire: OpenTelemetry's where one exists, `tensortap.*` otherwise.

The reference is made from this file. A comment after an empty line opens a section, with its first
line as the heading. A comment beside a name describes it, and one above a name is for developers.
"""

# A worker's resource
# With `nvidia-ml-py`, a worker names the only GPU that it sees or probes, or else that of its
# `LOCAL_RANK`. Among unlike GPUs that needs `CUDA_DEVICE_ORDER=PCI_BUS_ID`, or UUIDs in
# `CUDA_VISIBLE_DEVICES`.
SERVICE_NAME = "service.name"
SERVICE_VERSION = "service.version"
SERVICE_INSTANCE_ID = "service.instance.id"  # the worker's id
HOST_NAME = "host.name"
PROCESS_PID = "process.pid"
POD_NAME = "k8s.pod.name"  # K8S_POD_NAME or POD_NAME, else the pod's host name
RANK = "tensortap.rank"  # RANK, or Slurm's or MPI's
REPLICA = "tensortap.replica"  # shared by the workers that serve one copy of a model
ROLE = "tensortap.role"  # frontend, core, rank, child, or SGLang's detokenizer or controller
GPU_ID = "hw.id"  # the UUID of the worker's GPU; give it if none is found
GPU_MODEL = "hw.model"
GPU_DRIVER = "hw.driver_version"

# Events and log records
CATEGORY = "tensortap.category"
REQUEST_ID = "tensortap.request.id"  # an array on an error that names several
MODEL_NAME = "tensortap.model.name"
MODEL_VERSION = "tensortap.model.version"
REQUESTED_MODEL = "gen_ai.request.model"  # read where the model's name is absent
EVENT_NAME = "event.name"  # read where a log record has no `event_name`
DEVICE_DURATION = "tensortap.device.duration_ns"  # of the GPU work in an event with device=True
UNFINISHED = "tensortap.unfinished"  # True on an event that was still open when its agent stopped
LOG_ID = "tensortap.log.id"  # the `logid` of an ONNX Runtime session or run
# WARNING, ERROR or FATAL. The span event is named after the message.
LOG_SEVERITY = "tensortap.log.severity"  # on the span event that mirrors a warning or worse
CODE_FILE = "code.file.path"
CODE_LINE = "code.line.number"
CODE_FUNCTION = "code.function.name"

# Errors
EXCEPTION_EVENT = "exception"
EXCEPTION_TYPE = "exception.type"
EXCEPTION_MESSAGE = "exception.message"
EXCEPTION_ESCAPED = "exception.escaped"  # from other SDKs: the span has failed
EXCEPTION_STACKTRACE = "exception.stacktrace"
ERROR_TYPE = "error.type"  # what ended a span: an exception's type, or such as `tensor.nan`
# True on a span, span event or log record that shows a failure which another record reports.
# The collector stores it and does not count it, so one failure counts once without shared state.
ERROR_ECHO = "tensortap.error.echo"  # true on a copy of a failure, which is not counted
ERROR_UNCAUGHT = "tensortap.error.uncaught"  # where nothing caught it: main, thread or asyncio
THREAD = "thread.name"
# A record that stands for repeats which the agent folded: how many occurrences it counts as, and
# the first one's Unix nanoseconds. Its own time is the last one's.
ERROR_COUNT = "tensortap.error.count"  # how many occurrences the record stands for
ERROR_FIRST_TIME = "tensortap.error.first_time_unix_nano"  # when the first of them was
# One error record can name many requests, as an array in REQUEST_ID. With an ERROR_COUNT of 0 it
# counts no failure, and only adds its requests to the issue.
ERROR_MAX_REQUESTS = 4096  # in one record
# An array beside the request ids: each one's own trace id in hex, or "" for the record's trace.
ERROR_TRACE_IDS = "tensortap.error.trace_ids"  # the trace of each request
ERROR_REQUESTS_DROPPED = "tensortap.error.requests_dropped"  # more that failed, and are not named
LAST_STEPS = "tensortap.last_steps"  # bytes: a `LastSteps` of stored.proto

# Choosing an issue
# A record from any SDK can choose its issue.
FINGERPRINT = "tensortap.fingerprint"  # text or an array; equal ones in a service are one issue
# One of issue_kinds.VERDICTS.
ISSUE_KIND = "tensortap.issue.kind"  # with a fingerprint; the log's body is then the title
ISSUE_TENSOR = "tensortap.issue.tensor"  # the parameter or layer to blame

# A Status
# These are on the record that reports it. Only the code is always there.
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

# An engine's step
# The span is `vllm.step`, over `vllm.execute_model` and `vllm.sample_tokens`, or `sglang.step`,
# over `sglang.forward` and `sglang.sample`.
STEP_REQUESTS = "tensortap.step.requests"
STEP_TOKENS = "tensortap.step.tokens"
STEP_NEW_REQUEST_IDS = "tensortap.step.new_request_ids"  # array: those whose first step this is
STEP_PHASE = "tensortap.step.phase"  # prefill, decode or mixed
STEP_QUEUED = "tensortap.step.queued"  # the sequences that wait for a place in a batch
STEP_KV_CACHE_USAGE = "tensortap.step.kv_cache_usage"  # from 0 to 1

# An engine's request
# The span is `vllm.request` or `sglang.request`. Its other figures have `gen_ai.*` names.
REQUEST_PREEMPTIONS = "tensortap.request.preemptions"
# The record says all that the span does, so only that need be indexed.
REQUEST_RECORDED = "tensortap.request.recorded"  # true if its record is sent too

# Tensor statistics
# The span has an event for each tensor, in execution order. A statistic that was not chosen, or
# that has no finite element to cover, is absent.
TENSOR_STATS_SPAN = "tensor.stats"  # a window of healthy steps, or one anomaly
STEPS = "tensortap.steps"  # how many steps a window summarises
STEP_KIND = "tensortap.step.kind"  # of the steps behind the typical rms, such as decode
TENSOR_NAME = "tensortap.tensor.name"
TENSOR_DTYPE = "tensortap.tensor.dtype"
TENSOR_SHAPE = "tensortap.tensor.shape"
TENSOR_DEVICE = "tensortap.tensor.device"
# Unlike the window's totals, it is fit to be compared.
TENSOR_TYPICAL_RMS = "tensortap.tensor.typical_rms"  # the median rms in steps of one kind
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

# Anomalies
# A `tensor.stats` span with a kind is one occurrence of an issue, titled by its error status. Its
# last event is the blamed tensor. Without a kind, the span is healthy, whatever its counts.
ANOMALY_KIND = "tensortap.anomaly.kind"  # nan, inf, explosion, zeros or overflow
ANOMALY_TENSOR = "tensortap.anomaly.tensor"  # such as transformer.h.3.mlp.c_fc
# The enclosing block, such as transformer.h.3. Issues group by model and block, so that the step
# which first sees a bad block and the later steps which name its leaf make one issue.
ANOMALY_BLOCK = "tensortap.anomaly.block"  # its block, by which issues are grouped
OUTPUT_BLOCK = "output"  # the block, and the tensor's name, for what the model itself returns
INPUT_BLOCK = "input"  # the block, and the first name, of the arguments of a model's call
INPUT_OF = "the input of "  # before a module's name, for the tensor that it was handed
ANOMALY_LIMIT = "tensortap.anomaly.limit"  # the magnitude that was exceeded
ANOMALY_ROWS = "tensortap.anomaly.rows"  # an array of the bad rows
ANOMALY_REQUEST_IDS = "tensortap.anomaly.request_ids"  # an array of their requests
ANOMALY_ATTRIBUTED = "tensortap.anomaly.attributed"  # false if the ids are all of the step's
# A child of an anomaly that names several requests, with an event for each: Jaeger cannot search
# within an array.
ANOMALY_REQUESTS_SPAN = "tensor.requests"  # an anomaly's child, with an event for each request

# Profiles
# These spans come from PyTorch or ONNX Runtime. The first three attributes are on the top one.
PROFILE_RUNTIME = "tensortap.profile.runtime"  # pytorch or onnxruntime
PROFILE_DROPPED = "tensortap.profile.dropped"  # how many spans a bound cut
PROFILE_TIMED_OUT = "tensortap.profile.timed_out"  # a capture ended before its block did
PROFILE_KIND = "tensortap.profile.kind"  # such as operator, annotation, kernel or memcpy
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

# Models
# These are on a `model.load` span, and on an inventory's events. A model also has `model.unload`
# and `onnxruntime.run` spans.
MODEL_PATH = "tensortap.model.path"
MODEL_PROVIDERS = "tensortap.model.providers"  # array: execution providers, or a module's devices
MODEL_OUTPUTS = "tensortap.model.outputs"  # array of names
# All that a worker holds: an event for each model, at the time of its load. A worker sends one
# after each change, and repeats it this often while it holds any.
INVENTORY_SPAN = "model.inventory"  # all that a worker holds, with an event for each model
INVENTORY_SECONDS = 60

# Request records
REQUESTS_SPAN = "requests.summary"  # a worker's records of many requests
REQUESTS_IDS = "tensortap.requests.ids"  # array of strings
REQUESTS_ROWS = "tensortap.requests.rows"  # bytes: a row for each id, as in request_records.py
REQUESTS_LABELS = "tensortap.requests.labels"  # array of the strings to which rows refer
REQUESTS_STALLS = "tensortap.requests.stalls"  # bytes: packed as stalls.py says
REQUESTS_DROPPED = "tensortap.requests.dropped"  # what a bound left out, between the span's times

# Unsent events
# A tally of what sampling or an error storm left out keeps metrics exact.
UNSENT_SPAN = "events.unsent"  # has an event for each event name and model
UNSENT_BUCKETS = "tensortap.unsent.buckets"  # an array of counts by duration
UNSENT_DURATION = "tensortap.unsent.duration_ns"  # their total time
UNSENT_FAILED = "tensortap.unsent.failed"
# Inclusive upper bounds in nanoseconds; a last bucket has none. Stored, so they never change.
DURATION_BOUNDS = (
    10_000,
    *(step * 10**power for power in range(4, 9) for step in (10, 25, 50)),
    *(seconds * 10**9 for seconds in (10, 30, 60)),
)
