"""The table of rules that reduce an error message to its cause, in the order of their use.

A rule describes a library's format, never one error. Steps 1 to 9 are the listed rules: stored
issues are found by them, so they never change. A new rule goes in step 10, `log_headers.py` or
`wrappers.py`. To keep time linear, a repeat that could start again at each character is bounded, or
anchored to the start of its token.

Sizes, shapes, dtypes, devices, ids, paths, chosen names, prefixes and advice never split an issue.
The library, a code, an operator, a signal and the failure's own sentence always do. A name that is
a plain, unquoted word is known only by its place in the sentence, so elsewhere it can split one.
"""

import re
from typing import NamedTuple


def any_of(*patterns: str, flags: int = 0) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns), flags)


_LEVEL = r"(?:TRACE|DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL)"
_CLOCK = r"\d\d?:\d\d:\d\d(?:[.,]\d{1,9})?"
_SOURCE = r"(?:[A-Za-z]:)?[\w./\\+~-]{1,300}\.(?:py|c|cc|cpp|cu|cuh|h|hpp|go|rs)"
_ARGUMENTS = r"\((?:[^()]|\([^()]{0,200}+\)){0,800}+\)"
_TEMPLATE = r"(?:<[^()]{0,80}?>)?"
EXCEPTION_NAME = (
    r"(?:\w{1,60}(?:\.|::)){0,8}(?:[A-Z]\w{0,60})?(?:Error|Exception|Interrupt)(?<!^Error)"
    r"|(?:[a-z_]\w{0,60}\.){1,8}[A-Z][a-z]\w{1,60}|std::\w{1,40}|OutOfResources|StopIteration"
)

COLOURS = re.compile(r"\x1b\[[\d;]{0,20}[A-Za-z]|\ufeff")

# The rules run once for all messages that differ only in these digits, with nines in their place.
# So a rule that tells digits apart must look at a message's start, which NUMBER spares, or be in
# VALUES, with SPELLED_NUMBER matching what the nines would make of it.
NUMBER = re.compile(r"[0-9](?<=[\Wx][0-9])[0-9]*")
SPELLED_NUMBER = re.compile(r"(?:c|int|mat|batch)\d*9|[A-Za-z_]9[dD]")

# 1. What loggers and launchers put before each line. These are removed for as long as one matches.
PREFIX = any_of(
    r"\([^()\n]{0,60}pid=\d+[^()\n]{0,60}\) ?",  # vLLM, Ray
    r"\[(?:rank|default)\d+\]: ?|\[\d+,\d+\]<std\w+>: ?",  # torchrun, mpirun
    r"\[(?:Rank|RANK|PG) [^\]\n]{1,100}\]:? ?",  # c10d
    rf"\[[EWIF](?:\d{{3,4}} {_CLOCK})? {_SOURCE}:\d+\] ?",  # c10
    rf"[EWIF]\d{{4,8}} {_CLOCK} +\d+ (?:\d+ )?{_SOURCE}:\d+\] ?",  # glog
    r"\[[EWIFV]:onnxruntime:[^\n]{0,300}?:\d+ [^\n]{0,200}?\] ",
    # Before a bare code, the tag is all that shows TensorRT's format.
    r"\[(?:TRT|TensorRT(?:-LLM)?)\](?!:? (?:\[E\] )?\d{1,2}: ):? ?|\[[EWIFV]\] ?",
    rf"\[[^\]\n]{{0,24}}{_CLOCK}[^\]\n]{{0,40}}\]:? ?|\[ *\d+\.\d+\] ?",  # a time in brackets
    rf"(?:\d{{4}}[-/])?\d\d[-/]\d\d[ T]{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?:? ?(?:std(?:out|err) [FP] )?",
    rf"[A-Z][a-z]{{2}} +\d+ {_CLOCK} \S{{1,100}} [^\s:]{{1,60}}: |kernel: ",  # syslog
    rf"- [\w.]{{1,100}} - {_LEVEL} - |[-|] {_LEVEL} *[-|] (?:[\w.:<>]{{1,100}} [-|] )?",  # logging
    rf"{_LEVEL}:[\w.]{{1,100}}:(?!:)|\[ ?{_LEVEL} ?\]:? ?|{_LEVEL}(?:: ?| +)",
    rf"\[?{_SOURCE}:\d+\]:? ?",  # vLLM's place in the source
    r"[\w.-]{1,60} +\| ",  # docker compose
    r"[\w.-]{1,100}:\d+:\d+ \[\d+\] ",  # NCCL's host, process, thread and device
)

# 2. Errors that only carry another. All up to the end of a match is dropped.
WRAPPER = any_of(
    r"terminate called after throwing an instance of '[^'\n]{1,100}'\s{1,20}what\(\): *",
    r"^what\(\): *",
    r"(?:terminated|failed) with (?:exception|error):? (?:['\"](?=\w+[: ])|(?<=exception: ))",
    r"backend='\w{1,40}' raised:\s*",
    r"Exception during initialization: ",
    r"\A1 validation error for \w{1,100}\s+(?:Value error|Assertion failed), ",  # pydantic
    r"\b(?:User|Runtime)Warning: |\ACUDA initialization: ",
    r"\[TensorRT-LLM\]\[ERROR\] ",
    # Only before a whole sentence: "Permission denied" needs what was being done.
    r"\A(?:Error|Exception|Encountered an (?:error|exception)) (?:in|while|when|during) "
    r"[^:\n]{1,200}: (?=[A-Z](?:[^\s:]{0,60} ){5}\S)",
    r"INTERNAL ASSERT FAILED at \S{1,300} please report a bug to PyTorch\. (?=\S)",
    r"\A\"(?=[^\n]* [^\n]*\"\Z)",  # Triton's server quotes each line of its log
    r"^Error occurred when executing [^\n]{1,100}:\n+",
    r"[{ ,]['\"](?:message|msg)['\"]: ?['\"]",  # a structured log record, or an API's answer
    r"^(?:Error|error|Exception): +",
)
NAMED_EXCEPTION = re.compile(rf"(?:^|(?<=[:.] ))(?P<type>{EXCEPTION_NAME})(?::\s+|:?\Z)")
# As `repr` prints it. A quoted word alone is a value, such as a KeyError's key.
EXCEPTION_REPR = re.compile(
    rf"(?:^|(?<=[:.] ))(?P<type>{EXCEPTION_NAME})\((['\"])(?=[^\s'\"]{{0,200}} )"
)
REPR_END = re.compile(r"['\"],?\)\Z")
# Ray and TorchScript open every error alike. The real one follows frames without Python's header.
FRAMES = re.compile(r'(?m)^ *File "[^"\n]{1,500}", line \d|Traceback of TorchScript')
ERROR_AFTER_FRAMES = re.compile(rf"(?m)^(?:{EXCEPTION_NAME}): ")


class Format(NamedTuple):
    """A library's way to report an error. The cause is in `text`, or else after the match."""

    library: str
    pattern: re.Pattern[str]  # may capture `code`, `operator` and `text`


# 3. The first format found anywhere in the message decides. One that can hold another comes first.
FORMATS = [
    Format(library, re.compile(pattern))
    for library, pattern in (
        ("NVIDIA driver", r"\b(?P<code>S?Xid(?: \([^)\n]{1,60}\):)? \d+)\b(?P<text>)"),
        # No code: the logged form of a node's failure has none, and the operator says more.
        # An If or a Loop only carries the failure of a node in its subgraph.
        (
            "ONNX Runtime",
            r"Non-zero status code returned while running (?P<operator>\S{1,200}) node\. "
            r"(?>Name: ?'[^\n]{0,1000}?' ?Status Message:)(?! ?Non-zero status code)",
        ),
        ("ONNX Runtime", r"\b(?P<text>CU(?:DA|DNN|BLAS|RAND|FFT) failure \d+: [^\n]*)"),
        (
            "ONNX Runtime",
            r"\[ONNXRuntimeError\] : \d+ : (?P<code>\w+) : "
            r"(?:Load model from [^\n]{1,500}? failed: ?)?(?:Exception during \w+: )?",
        ),
        (
            "TensorRT",
            r"In node -?\d+ (?:with name: [^\n]{0,300}?and operator: (?P<operator>\S{0,100}) )?"
            r"\(\w+\): (?P<code>[A-Z_]+):",
        ),
        # What comes first in the brackets may be the name of a layer or a tensor.
        # The words for a code differ between versions, and some lines have only its number.
        (
            "TensorRT",
            r"Error Code (?P<code>\d+): [\w ]{1,40}? \("
            r"(?:(?:I\w{1,40}Layer )?(?:\(Unnamed Layer[^:\n]{1,100}|[^\s:]{1,200}): )?",
        ),
        ("TensorRT", r"\A(?:Error\[|\[(?:TRT|TensorRT)\]:? (?:\[E\] )?)(?P<code>\d{1,2})\]?: "),
        ("TensorRT", r"While parsing node number \d+ \[(?P<operator>\w+)(?P<text>)"),
        (
            "NCCL",
            r"NCCL [Ee]rror(?: in: [^,\n]{1,300},|(?: \d+)?:) (?P<code>[a-z][a-zA-Z ]{1,80}[a-z])"
            r"(?:[^\n]{0,300}+\n){0,4}?[^\n]{0,400}?Last error:\s*(?P<text>[^\n]*)",
        ),
        (
            "NCCL",
            r"NCCL [Ee]rror(?: in: [^,\n]{1,300},|(?: \d+)?:) (?P<code>[a-z][a-zA-Z ]{1,80}[a-z])"
            r"(?P<text>)",
        ),
        ("NCCL", r"NCCL WARN "),
        ("NCCL", r"(?P<text>Watchdog caught collective operation timeout)"),
        ("Triton", r"Triton Error \[(?P<code>\w+)\]: (?:Code: \d+, Mess+age: )?(?P<text>[^\n]*)"),
        ("Triton", r"(?P<text>out of resource: [\w ]+)"),
        # The kernel's source stands between the place and the reason.
        ("Triton", r"\Aat \d+:\d+:(?:[^\n]*+\n)+? *\^\n"),
        ("CUDA", r"thread: \[[\d,]{1,30}\] (?P<text>Assertion [^\n]*)"),
        ("CUDA", r"\b(?P<text>(?:CUDA|HIP|XPU|MPS backend) out of memory)(?=\.| \(|\Z)"),
        (
            "CUDA",
            r"\b(?P<code>(?:CUDA|HIP|cuDNN|cuFFT|cusolver|CUDA driver) error): (?P<text>[^\n]*)",
        ),
        (
            "gRPC",
            r"RPC that terminated with:\s+status = StatusCode\.(?P<code>\w+)\s+"
            r"details = \"(?P<text>[^\n]*?)(?:\"?\n|\" debug_error_string|\"?\Z)",
        ),
        ("gRPC", r"\AgRPC (?P<code>[A-Z_]+): (?P<text>[^\n]*)"),  # from `wrappers.rpc_status`
    )
]

# 4. Where the statement of the failure ends, whatever the punctuation.
END = any_of(
    r"Exception raised from |frame #\d|C\+\+ CapturedTraceback|Stack ?trace:",
    r" ?; ?GPU=",  # ONNX Runtime's CUDA call
    r" when calling ",  # cuBLAS
    r"(?<= failed) : ",  # NCCL: one broken link gives each peer another errno
    r"CUDA kernel errors might|Compile with `|Search for `| Please ",  # advice on the same line
    r"(?<=[\w.!)'])\\n(?=[A-Z]|\\n)|['\"](?:\}*, ?['\"]\w{1,60}['\"]:|\}+\Z)",  # of a quotation
    r" ?\(when checking argu",
    r" \[type=\w{1,60}[,\]]",  # pydantic
    r" \(\w{1,100} at \S{1,300}:\d",  # c10
    r" In \w{1,100} at \S{1,300}:\d",  # TensorRT
    r"[,;] (?:please|try|consider|see|you (?:can|may|might|should)) ",
    r" \((?:function |Triggered internally|run with |see |try |hint|set )",
)

# 5. Where in the source a message came from, and what else is not part of its statement.
NOISE = [
    re.compile(pattern)
    for pattern in (
        # A file and line, then a C++ signature or a function's bare name.
        rf"(?<![^\s:]){_SOURCE}:\d+ (?:"
        rf"(?:[\w:<>,*& ]{{0,200}}?::)?[\w~]{{1,100}}{_TEMPLATE}(?:\(\))?{_ARGUMENTS}"
        rf"(?:::<lambda{_ARGUMENTS}>)?(?: const)?(?: \[with [^\]]{{0,600}}\])?"
        rf"|[\w:~<>]{{1,200}}(?: ?\(\))?) ",
        # The condition that failed, when a sentence follows it.
        r"\A[^\n]{1,400}? was false\. (?=\s*\w)",
        r"\[enforce fail at [^\]]{1,200}\] [^\n]{0,200}?\. (?=\w)",
        r"\AAssertion failed: (?=[^\n]{1,300} && \")",
        r"(?<=\. )(?:Did|Do|Have|Are) you [^.?\n]{1,200}\? ",  # advice, ahead of the reason
        r"\A\w{1,60}Error\(['\"]",  # Triton's compiler
        r"\bin ensemble '[^'\n]{1,200}', |\[request id: [^\]\n]{0,200}\] ",  # Triton's server
        r"(?<=check failed) at: \S{1,300}(?=, condition)",
    )
]

# 6. Sentences. The next is read only if those so far say little, and if it is not advice.
SENTENCE_END = re.compile(r"(?<=[^.\s])(?<!\be\.g)(?<!\bi\.e)(?<!\bvs) ?[.!?](?:\s+|\Z)|\s*\n\s*")
ANNOUNCES = re.compile(r"(?i)\b(?:failed|failure|error|exception|occurred|invalid model)\b")
ADVICE = re.compile(
    r"(?i)(?:please|try|consider|see|if|for|to|use|make sure|ensure|you|set|check(?! failed)|note"
    r"|hint|did you|perhaps|maybe|refer|visit|search for|compile with|run with|(?:re)?install"
    r"|(?:in|de)crease|reduc(?:e|ing)|upgrade|contact|retry(?:ing)?"
    r"|(?:this|it)(?: error)? (?:may|might|can|could|usually|often|typically|"
    r"is (?:likely|probably|usually)))\b"
)

# 7. Numbers that name an error and do not measure anything.
CODE = re.compile(
    r"(?i)(?<!vendor )\b(?:errno|error|(?:error|exit|status|return) ?code|status|code|signal|HTTP)"
    r"(?:: ?| ?= ?| )(-?\d{1,5})(?![\w/]|\.\d)"
)

# Quoted names that say what is broken. Other quoted names are data.
KEPT_NAME = any_of(
    r"(?:module named|no attribute|keyword argument|import name|\Aname|symbol:) '?([\w.]{1,100})",
    r"\A[\"'`]([\w:.]{1,100})[\"'`] (?:not implemented for|object)",
    r"\b(aten::\w{1,100})|\bStatusCode\.([A-Z_]+)",
    # ONNX operators
    r"(?:\bOp \(|[Oo]p_?[Tt]ype: ?|operator \(|No [Oo]p registered for |registered for op: )(\w+)",
    r"\b([A-Z]\w{1,60})\(-?\d+\) (?:node|is not a registered)|:([A-Z]\w{1,60})\(\d+\)",
)

_DTYPE = (
    r"(?:(?:struct|unsigned|signed) )?(?:(?:c10|at|std)::|(?:torch|np|numpy|tl)\.(?:cuda\.)?"
    r"|CPU|CUDA)?"
    r"(?:(?i:b?float|half|double|long(?: long)?(?: int)?|short(?: int)?|[qu]{0,2}int|bool|char|byte"
    r"|complex(?:float|double|half)?|(?:fp|bf)(?=\d))(?:\d{1,3}\w{0,12})?(?:Tensor|Type)?|__int64)"
)
_UNIT = r"(?:[kKMGTP]i?B|B|bytes?|[mun]?s|(?:milli|micro)?sec(?:ond)?s?|min(?:ute)?s?|hours?)"

# 8. What varies between occurrences of one cause. Each match becomes PLACEHOLDER.
PLACEHOLDER = "#"
VALUES = [
    re.compile(pattern)
    for pattern in (
        r"\b[a-z][a-z0-9+]{1,15}://[^\s'\"]+",
        # What was found instead, and TensorRT's names for fused nodes, run to the end.
        r"(?:(?<=but got )|(?<=but found )|(?<=but received )|(?<=, got )|(?<=, expecting )).*",
        r"\{ForeignNode\[.*|(?<=implementation for node ).*",
        r"(?:(?<=[Nn]ode )|(?<=parameter ))\([^()]{0,200}\)|\(Unnamed Layer\* \d+\) \[\w+\]",
        r"tensor\(\w{1,20}\)|torch\.Size",
        r"(?<!\w)'[^'\s]{0,300}'(?!\w)|(?<!\w)\"[^\"\s]{0,300}\"(?!\w)",
        r"(?<=[Nn]ame )'[^']{0,200}'|'(?:[A-Za-z]:\\|/)[^']{0,300}'",
        # Lists and mappings, inner ones first.
        *[r"\[[^\[\]]{0,400}+\]|(?!\A)\{[^{}]{0,400}+\}"] * 2,
        r"(?!\A)[\[{][#\d'\"][^\]}]*\Z",  # one that was cut short
        # Paths, files, dotted names and hosts.
        r"(?<![\w/\\])(?:[A-Za-z]:[\\/]|[~.]{0,2}/)[^\s'\",:()]+",
        r"(?<![\w./\\-])[\w.-]++(?:(?:[/\\][\w.-]++){2,}|[/\\](?=[\w.-]*?[\d._-]\w)[\w.-]++)",
        r"(?<![\w.-])[\w-]++(?:\.[\w-]++)*?\.(?:onnx|ort|bin|pth?|ckpt|safetensors|gguf|engine|plan"
        r"|trt|json|ya?ml|txt|model|py|cc|cpp|cu|h|so|dll|png|jpe?g|wav|weight|bias"
        r"|com|net|org|io|local|internal|svc)\b",
        r"(?<![\w.-])[\w.-]++(?:<\d+>|:\d{2,5}\b)|(?<![\w:])(?:[0-9a-f]{0,4}:){3,7}[\w%]+",
        r"(?<= to )\([\w.#-]{1,200}, \d{1,5}\)",  # a host and its port
        # Names of nodes, inputs and hosts, and ids.
        r"(?i:(?<=\binput: )|(?<=\boutput: )|(?<=\bname: )|(?<=\bname:)|(?<=\bnode: )|(?<=\bnode:)"
        r"|(?<=\btensor: )|(?<=\bhost: )|(?<=\bfor tensor )|(?<=\bfor node )|(?<=\bfor input )"
        r"|(?<=\bfor output )|(?<=\bon host )|(?<=\bfor binding )|(?<=\bmissing input )"
        r"|(?<=\bidentifier: )|(?<=\bid: )|(?<=\bkey: )|(?<=mismatch for )|(?<=state_dict for ))"
        r"(?!of )[^\s,;()=:]+",
        r"(?<=\w=)(?<!reason=)(?<!cause=)(?<!error=)(?<!err=)(?<!status=)(?<!code=)(?<!kind=)"
        r"[^\s,;()=]+",
        r"(?:(?<=\b[Ii]nput )|(?<=\b[Oo]utput )|(?<=\b[Tt]ensor )|(?<=\b[Nn]ode )|(?<=\blayer ))"
        r"(?:[A-Za-z]++[_.]\w[\w.]*|\([^\s()]{1,100}\))",
        rf"\b(?<!too ){_DTYPE}\b",
        r"\b(?:cuda|cpu|mps|xpu|hip|meta)\b(?::\d+)?",
        r"(?<!`)\b(?:nan|inf)\b",
        # Any word with a digit, but for the likes of `conv2d` and `mat1`.
        r"(?<![\w.-])(?![A-Za-z_]+[1-3][dD]\b|(?:mat|batch)[12]\b)"
        rf"(?=[\w.-]*?\d)[\w.+-]*\w(?: ?{_UNIT}\b)?",
        r"#(?:(?:,? and |,? or | [x*+=] |[, ]+|x)#)+",  # lists and sums of any length
    )
]

# 9. Messages that any code can raise, so that the place has to tell their causes apart.
GENERIC = any_of(
    r"object (?:has no attribute|is not|of type|cannot be|does not support)",
    r"\A(?:list|tuple|string)(?: assignment)? (?:index|indices)|\Apop from|division (?:or|by)",
    r"values to unpack|\Acannot unpack|unsupported operand|not supported between|unhashable type",
    r"\Ainvalid literal|\Acould not convert|\Acan only concatenate|argument must be|is not in list",
    r"empty sequence|argument is empty|maximum recursion depth|changed size during iteration",
    r"\AExpecting value|\ACannot read propert|nil pointer dereference",
)

# 10. Corrections to step 8, for messages in no library's format.
_NAMED_THING = (
    r"(?i:model|adapter|lora|deployment|application|app|actor|replica|queue|topic|bucket|table"
    r"|collection|index|tenant|user|account|project|namespace|pod|container|host|node|worker|job"
    r"|session|endpoint|repo|repository|dataset|service|pipeline|file|directory|folder|volume|key"
    r"|servable)"
)
_PART = (
    r"(?:name|id|type|file|path|dir|directory|weights?|config|configuration|version|server|key|data"
    r"|index|state|list|group|pool|process|is|was|has|that|which|\w+(?:ing|ed|er|ion|s))"
)
# Values that step 8 takes for words. The group `value` becomes PLACEHOLDER.
MISSED_VALUES = [
    re.compile(pattern)
    for pattern in (
        r"(?P<value>\(nil\)|<nil>|\(null\)|\b(?=[a-f]*[c-f])[a-f]{8,}\b"
        r"|\b[\w.+-]{1,64}@[\w.-]+\w)",
        r"\b(?:address|addr|pointer|ptr|handle):? (?P<value>nil|null|NULL|nullptr|None)\b",
        r"(?<![\w.-])(?P<value>[A-Za-z_]{1,40}:\d{6,})\b",  # step 8 takes only a port's length
        # A name that someone chose: by its quotes, its spelling, or its place in the sentence.
        rf"\b{_NAMED_THING}(?: name| id)?:? (?P<value>`[^`]{{1,200}}`|'[^']{{1,80}}'"
        r"|\"[^\"]{1,80}\")",
        r"\b(?i:model|adapter|repo|repository|dataset):? (?P<value>[\w.-]{1,100}/[\w./:-]*\w)",
        rf"\b{_NAMED_THING}:? (?P<value>(?!(?:re|non|pre|un|in|out|start|warm|set|time|shut)-)"
        r"[A-Za-z][A-Za-z\d]*+(?:-\w++)++|[a-z]++(?:_[a-z\d]++)++(?= (?:is|was|has|not|does) ))",
        rf"\b{_NAMED_THING} (?P<value>(?!{_PART} )[\w.-]++)"
        r"(?= (?:(?:is |was )?not (?:found|loaded|ready|registered)"
        r"|does not exist|already exists|found (?:under|in|at) ))",
        rf"\b{_NAMED_THING} failed: (?P<value>[\w.-]++)(?=, )",
        r"\b(?:for|from) (?:tenant|user|customer|account) (?P<value>[\w.-]++)(?=[:,]|\Z)",
        r"\b(?:named|called) (?<!module named )(?P<value>[\w.-]++)(?= (?:is|was|in|exists)\b|\Z)",
    )
]
# Java's, Go's and JavaScript's messages that any code can raise, which step 9 lacks.
MISSED_GENERIC = any_of(
    r"\ACannot (?:invoke|read|assign|load|store|throw|enter) .{0,300} because .{1,300} is null\Z",
    r"\A(?:Index|Range) .{1,80} out of bounds for length|\AString index out of range",
    r"\Aclass \S+ cannot be cast to class",
    r"\A(?:runtime error: )?(?:index|slice bounds) out of range \[|\Ainterface conversion: ",
    r"\A(?:assignment to entry in nil map|send on closed channel|close of (?:closed|nil) channel)",
    r"\ACannot (?:set|destructure) propert|\ACannot convert undefined or null to object",
    r"\AMaximum call stack size exceeded",
)
# Words that step 8 takes for values, though they say what went wrong.
MISSED_NAMES = any_of(
    r"\b((?=[A-Z\d_]*?(?:ERR|FAIL|INVALID|TIMEOUT|TIMED_|EXCEEDED|DENIED|REFUSED|NOT_|OUT_OF"
    r"|EXHAUSTED|UNAVAILABLE|UNSUPPORTED|MISMATCH|EXPIRED))[A-Z][A-Z\d]*+(?:_[A-Z\d]++)++)\b",
    r"\b(SIG[A-Z]{3,6}|E(?:CONN|ADDR|HOST|NET|NO|TIMED|AI_)[A-Z]{2,10}"
    r"|EPIPE|EACCES|EPERM|EMFILE)\b",
    r"(?<=['\"=\[])((?:cuda|hip|nccl)Error[A-Z]\w+|[A-Z]\w{1,60}(?:Error|Exception))\b",
    r"(?i:(?:\b|_)(?:reason|cause|error|err|status|state|code|kind|error_?type))['\"]?"
    r"(?:: ?|=| is | was | )[\['\"]?(?!REDACTED)"
    r"([A-Za-z][A-Za-z_-]{2,60}|[A-Z]{1,5}-?\d{3,5})"
    r"(?![\w./\\-]| [^\s=]++(?!=))",
    r"(?i:\b(?:status|code|error|result)):? ?=? ?(\dx[\da-fA-F]{1,8})\b",
    r"(?i:env(?:ironment)? var(?:iable)?) ['\"`]?([A-Z][A-Z\d_]+)",
    # A place in the source, where it is all that there is.
    r"(?:\bpanicked at|\AAssertion fail(?:ed)?:?(?= \S+\Z)) \S{0,300}?([\w-]{1,80}+\.\w{1,3}):\d",
    r"\b(lib[\w+-]{1,60})\.(?:so|dylib)[\d.]*: cannot open",
    r"\[((?:[A-Za-z][a-z]*+ ){2,20}[a-z]++)\.?\]",  # a sentence, and not a list
    r"(?i:\b(?:assert(?:ion)?|check)(?: failed| error)?:? )"
    r"(?:\S{1,300}:\d+ )?['\"]([^'\"\s]+)['\"]",
    r"(?i:(?:\b|_)(?:(?:exit|status|return|error)_code|exit status|rc|retcode|errcode)['\"]?"
    r"(?:: ?| ?= ?| ))(-?\d{1,5})\b",
)
