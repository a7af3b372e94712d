"""Takes off what runtimes and callers put around an error's message.

`message_rules.py` knows particular programs' wrappers. These rules go by form, so they
hold for a program that nobody has listed. Each function returns its text unchanged if none applies.
"""

import json
import re

from tensortap_collector.analyze.message_rules import EXCEPTION_NAME, any_of

# Records and quotations ---------------------------------------------------------------------------

_SAID = ("message", "msg", "Message", "event", "detail", "log", "fields", "body")
_REASON = ("error", "err", "exception", "exc_info", "cause", "reason")
_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_LOGFMT = re.compile(rf"(?<!\S)([\w.]{{1,40}})=({_QUOTED}|\S*)")
_LOGFMT_LINE = re.compile(
    rf'(?>[\w.]{{1,40}}=(?:{_QUOTED}|[^\s"]*+) +)*?(?:msg|message|err|error)='
)
_RECORD = re.compile(r'(?:data: ?|b\')?\[?(?=\{\s*")')
_ERROR_FIELD = re.compile(r'(?<= )(?:err|error)=(?=")|(?<=\s)(?=\{")')
# Rust's `{:?}` and Python's `repr`, of errors nested around one text.
_VARIANTS = re.compile(
    r"(?:[A-Z][\w:]{0,60}(?:\(| \{ (?:\w{1,30}: [\w:]{1,40}, ){0,4}\w{1,30}: )){1,8}"
    rf"(?P<text>{_QUOTED})(?=[ ,)}}])"
)
_OLD_PANIC = re.compile(r"thread '[^']{0,100}' panicked at '(?P<text>.*)', (?P<place>\S+:\d+)")
_GROUP_REPR = re.compile(r"(?:\w*ExceptionGroup\('[^']{0,200}', \[){1,8}(\w+)\((['\"])(.*?)\2[,)]")
_RPC = [
    re.compile(pattern)
    for pattern in (
        r"RPC that terminated with:\s+status = StatusCode\.(?P<code>\w+)\s+"  # Python
        r"details = \"(?P<text>(?s:.*?))(?:\"\s+debug_error_string|\"\s*>|\"?\Z)",
        r"\brpc error: code = (?P<code>\w+) desc = (?P<text>(?s:.*))",  # Go
        r"\Astatus: (?P<code>[A-Z]\w+), message: \"(?P<text>.*?)\", details: ",  # Rust
        r"\AStatus \{ code: (?P<code>[A-Z]\w+), message: \"(?P<text>.*?)\"(?:, \w+: | \})",
        r"\b\w{1,40}Error\(code=StatusCode\.(?P<code>\w+), details=\"(?P<text>.*?)\"\)",
        r"\AStatus\(StatusCode=\"?(?P<code>\w+)\"?, Detail=\"(?P<text>.*?)\"[,)]",  # .NET
        r"\A(?:\d\d? )?(?P<code>CANCELLED|UNKNOWN|INVALID_ARGUMENT|DEADLINE_EXCEEDED|NOT_FOUND"
        r"|ALREADY_EXISTS|PERMISSION_DENIED|RESOURCE_EXHAUSTED|FAILED_PRECONDITION|ABORTED"
        r"|OUT_OF_RANGE|UNIMPLEMENTED|INTERNAL|UNAVAILABLE|DATA_LOSS|UNAUTHENTICATED)"
        r": (?P<text>(?s:.*))",  # JavaScript, and Java
    )
]


def unquoted(message: str) -> str:
    """What a JSON or logfmt record, or a printed value, says."""
    if match := _VARIANTS.match(message):
        text = _string(match["text"])
        # Beside a word or two, the variants' names are most of what is known.
        return text if says_enough(text) else f"{message[: match.start('text')]}{text})"
    if message.startswith('"') and says_enough(message) and re.fullmatch(_QUOTED, message):
        return _string(message)
    if match := _OLD_PANIC.match(message):
        return f"thread '' panicked at {match['place']}:\n{match['text']}"
    if match := _GROUP_REPR.match(message):
        return f"{match[1]}: {match[3]}"
    if _LOGFMT_LINE.match(message):
        fields = {key: _string(value) for key, value in _LOGFMT.findall(message)}
        return _said_in(fields) or message
    if match := _RECORD.match(message):
        record = _json(message[match.end() :])
        return _said_in(record) or _sentence_in(record) or message
    if match := _ERROR_FIELD.search(message.partition("\n")[0]):
        value = _json(message[match.end() :])
        if reason := value if isinstance(value, str) else _said_in(value, _REASON):
            opening = _LOGFMT.sub("", message[: match.start()]).strip(' \t":-')
            if '"message"' not in message:
                return reason if stands_alone(reason) else f"{opening}: {reason}"
    return message


def _json(text: str) -> object:
    try:
        return json.JSONDecoder(strict=False).raw_decode(text)[0]
    except (ValueError, RecursionError):
        return None


def _string(value: str) -> str:
    found = _json(value) if value.startswith('"') else None
    text = found if isinstance(found, str) else value.strip('"')
    return text.encode(errors="replace").decode()  # an escape can spell half a character


def _said_in(record: object, keys: tuple[str, ...] = _SAID + _REASON, depth: int = 3) -> str:
    if isinstance(record, str):
        return record.encode(errors="replace").decode().strip()
    if not isinstance(record, dict) or not depth:
        return ""
    said = {key: _said_in(record[key], depth=depth - 1) for key in keys if key in record}
    parts = (next(filter(None, map(said.get, group)), "") for group in (_SAID, _REASON))
    whole = ": ".join(dict.fromkeys(filter(None, parts)))
    inner = (_said_in(v, keys, depth - 1) for v in record.values() if isinstance(v, dict))
    return whole or next(filter(None, inner), "")


def _sentence_in(record: object, depth: int = 4) -> str:
    """The first under any key, since a record's quoted texts would all be taken for values."""
    if isinstance(record, str):
        return _said_in(record) if says_enough(record) and " " in record else ""
    if not isinstance(record, dict | list) or not depth:
        return ""
    values = record.values() if isinstance(record, dict) else record
    return next(filter(None, (_sentence_in(value, depth - 1) for value in values)), "")


def rpc_status(error_type: str, message: str) -> str:
    """A gRPC status in one spelling, whichever language printed it, or only the server's error."""
    # Other programs use the codes' names too, so the barest form needs more to go by.
    is_certain = "grpc" in error_type.lower() or message[:1].isdigit()
    for pattern in _RPC if is_certain else _RPC[:-1]:
        if match := pattern.search(message):
            code = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", match["code"]).upper()
            code = code.replace("CANCELED", "CANCELLED")
            if code == "UNKNOWN" and match["text"].strip():  # what an uncaught exception becomes
                return match["text"]
            return f"gRPC {code}: {match['text']}"
    return message


# Clauses that say nothing -------------------------------------------------------------------------

_FAILURE = (
    "errors?|err|exceptions?|fail(?:ed|ure|s)?|panic(?:ked)?|fatal|rejection|crashed|wrong|raised"
    "|thrown|threw|uncaught|unhandled"
)
_FILLER = (
    "an?|the|this|one|or|more|multiple|several|all|some|something|went|in|on|at|of|to|by|from|for"
    "|with|while|when|during|after|due|because|is|was|were|has|have|been|got|had|hit|caught"
    "|occurr?ed|happened|encountered|returned|received|reported|following|below|last|original|nested|inner"
    "|underlying|root|cause|caused|reason|message|details?|type|internal|unknown|unexpected(?:ly)?"
    "|critical|runtime|remote|upstream|backend|server|serving|client|service|application|worker"
    "|engine|scheduler|executor|actor|thread|goroutine|main|background|async|tasks?|taskgroup|job"
    "|promises?|rejected|future|requests?|response|handler|handle|handling|process(?:ing)?"
    "|call(?:ing)?|invocation|invoke|target|method|function|operation|execut(?:e|ing|ion)"
    "|inference|infer|generat(?:e|ing|ion)|predict(?:ion)?|stream(?:ing)?|rpc|grpc|http|api|asgi"
    "|run(?:ning)?|fetch|attempts?|retries|terminating|rank|shard|id"
)
_VALUE = r"[\w.:#-]*?\d[\w.-]*+|\"[^\"\n]{0,60}\"|'[^'\s]{0,60}'|\[\d+\]|\(in promise\)"
_CLAUSE = re.compile(rf"(?i)(?>(?:{_FAILURE}|{_FILLER}|{_VALUE})(?![\w'-]),? ?){{1,16}}+")
_FAILS = re.compile(rf"(?i)\b(?:{_FAILURE}|caused by|\Ainternal\Z|\Aunknown\Z)\b")
_HAS_CODE = re.compile(r"(?i)\b(?:error|http) (?!500)-?\d+\b(?![\w.-])|\A(?!500)[45]\d\d ")
SERVER_ERROR = re.compile(r"500(?:(?<=code: 500)|(?<=rror 500)|(?<=HTTP 500))")
_CLAUSE_END = re.compile(
    rf"[:.!;]\s+|(?<= )(?:-+ |(?!Error:|Exception:)(?=(?:{EXCEPTION_NAME}): ))|\n\s*"
)
# What a runtime prints around any error.
_RUNTIME = any_of(
    r"\Athread '[^'\n]{0,100}'(?: \(\d+\))? panicked at \S{1,300}:\s++(?!called `Option)",
    r"\Acalled `Result::unwrap\(\)` on an `Err` value: ",
    r"\A(?:http: )?panic(?: serving \S{1,100})?: ",
    r"\A(?:Uncaught (?:\(in promise\) )?|(?:\(node:\d+\) )?UnhandledPromiseRejectionWarning: )"
    r"(?=\w*Error\b)",
    r"\A[^\n]{0,300}?(?:; nested exception is | ---> |uncaught exception of type )",
    r"\AException calling application: |\AUnexpected <class '[\w.]{1,100}'>: ",
    r"\A[^'\"\n]{0,200}(?:\{'\w{1,40}': ){0,3}"  # an API's answer
    r"\{['\"](?:error|detail)['\"]: ?['\"](?=[^'\"]* )",
    r"\ATask exception was never retrieved\nfuture: <Task [^\n]{0,600}? exception=",
    r"\A\d{3} (?:Client|Server) Error: [^\n]{1,60} for url: [^\n]*\n\s*(?=[^\n]* [^\n]* )",
    r"\A!!! (?:Exception|Error)[\w ]{0,60} !!! ",
    # Ray. The reason comes last, and the usual one stays with messages that were cut before it.
    r"\AThe actor died unexpectedly[^\n]*\n(?:[^\n]*+\n){0,12}?"
    r"(?=The actor is dead because (?!its worker process))",
    r"\AFailed to retrieve object [^\n]*\n\n(?!The object's owner has exited)",
    r"\A[A-Z][a-z]{1,20} Exception: ",
    r"\A[^\n]{0,200}?\bException from \S{1,300}:\d+:\n",  # OpenVINO, at each rethrow
    r"\AOne or more errors occurred\. \(",
    r"\A(?:error|fatal error|Error|ERROR|FATAL|Fatal error): +(?=[A-Z]\w*[({ ]\S)",
)
# Types that exist to carry another error.
CARRIER = re.compile(
    r"(?:Aggregate|Execution|Completion|Invocation(?:Target)?|UndeclaredThrowable|InInitializer"
    r"|Runtime|Retry|\b)(?:Error|Exception)\Z"
)
# What a caller was doing, as Go and many others put it before the reason.
_ATTEMPT = any_of(
    r"(?i:(?:failed|unable) to|could ?n[o']t|error (?:in|on|while|when|during|\w+ing)"
    r"|(?:encountered|got) an (?:error|exception)) (?:[^:.\n]|[:.](?! )){1,120}+: ",
    r"(?!(?i:assert|check))(?:[\w.-]{1,40} ){1,4}failed(?: with(?: error)?)?: ",
    r"[a-z]{2,20}ing (?:[\w-]{1,30} ){0,3}[\w-]{1,30}: ",
    r"[\w ]{1,60} failed with status(?: code)? \d{3}\. Details: ",
    r"[^\n{]{1,100}?[,|] err(?:or)?(?::| =) ",
    r"(?i:failed to|unable to|could not) (?:[^:.\n]|\.\w){1,120}+\. (?:Reason|Cause|Details): ",
    # AWS's codes that stand for any cause
    r"An error occurred \((?:Model|Validation)\w{1,30}\) when calling the \w{1,60} operation: ",
    r"[45]\d\d (?:[A-Z][a-z]{1,15} ?){1,4}: ",  # an HTTP status
    r"<?\w{1,60}(?:Error|Exception):? ?\(code=-?\d{1,9}, message=",
    r"\w{1,60}(?:Error|Exception):(?=[A-Z][a-z])",
    r"(?!(?i:assert|check))(?:[\w.-]{1,40} ){1,4}failed (?:for|on|in) [^:\n]{1,100}: ",
    r"(?!gRPC)[^\n]{0,200}?\bUNAVAILABLE(?: state)?: (?=Internal: |Unknown: )",  # Triton's server
)
_BARE_ATTEMPT = any_of(
    r"(?i:(?:failed|unable) to|could ?n[o']t|error (?:in|while|\w+ing)) (?:[^:.,]|\.\w){1,80}+\.?",
    r"(?:[\w.-]{1,40} ){1,4}failed\.?",
)
# Who speaks: a function or a program, spelled as no word is. PyTorch's `cat():` says what is wrong.
_SPEAKER = re.compile(
    r"(?:[a-z][a-z\d]*+(?:[_-][a-z\d]++){1,8}|[a-z]++(?:[A-Z][a-z]++){1,6}"
    r"|(?:\w{1,60}::){1,6}[a-z]\w{0,60}(?<!error)) ?: +"
)
# Any few words that end by announcing an error, with or without a colon.
_ANNOUNCEMENT = re.compile(
    r"(?:[\w.-]{1,40} ){1,6}?"
    r"(?:(?:error|exception|failed|declined|rejected):\s+|exception (?=[A-Z][a-z]+ ))"
)
# The system's and the network's reasons, which mean little without the call that met them.
_ANY_CALLS_REASON = re.compile(
    r"no such (?:file or directory|host|device)|permission denied|operation not \w+|broken pipe"
    r"|connection (?:refused|timed out|reset by peer)|no space left on device|too many open files"
    r"|cannot allocate memory|address already in use|resource temporarily unavailable"
    r"|device or resource busy|read-only file system|no route to host|network is unreachable"
    r"|(?:temporary failure in name resolution|name or service not known)|out of memory"
    r"|context deadline exceeded|dial tcp|os error|errno|cannot open shared object file",
    re.IGNORECASE,
)
_LIBRARYS_OWN = re.compile(r"(?i)assert|check|aten::|\b(?:cu|hip|nccl|triton)")
_ADDED_REASON = re.compile(r"(?<=[:.] )(?:Error|Exception): ")
_OWN_WORD = re.compile(r"(?<![^\s(`])[^\W\d]+(?![^\s,:)`])")
_WHOLE_REASON = 5
_NAMES_CULPRIT = re.compile(r"(?i:unknown|unsupported|unrecognized) [a-z ]{1,60}:? ['\"`]\S+")
_RAISES = re.compile(rf"(?:{EXCEPTION_NAME})(?:\(\w+\))?:?")
_WORDS = re.compile(r"[^\W\d]\w*")
_POINTS_ELSEWHERE = any_of(
    r"(?i:\bsee|please|check)\b[^.\n]*",
    r"\A.*\(\d+ sub-exceptions?\)|\ARetryError\[.*|\Anull\Z",
)
_FEW_WORDS = 3
_ADVICE = re.compile(
    r"(?i)(?:please|try|see|check|if|you|retry(?:ing)?|make sure)\b"
    r"|this(?: error)? (?:is|may|might|can|could|means|usually|often|typically|happens|indicates)\b"
)


def says_enough(text: str) -> bool:
    """Whether a text can stand without what wraps it. "Permission denied" cannot."""
    return len(set(_WORDS.findall(text[:300]))) > _FEW_WORDS or text.count(" ") > _FEW_WORDS


def says_nothing(message: str) -> bool:
    """Whether a message says only that something has failed."""
    line = _POINTS_ELSEWHERE.sub("", message.partition("\n")[0][:300])
    clauses = filter(None, (clause.strip() for clause in re.split(r"[:.!;](?: |\Z)", line)))
    return all(_CLAUSE.fullmatch(clause) and not _HAS_CODE.search(clause) for clause in clauses)


def names_only_an_attempt(message: str) -> bool:
    """Whether a message says what failed, and not why."""
    return bool(_BARE_ATTEMPT.fullmatch(message.partition("\n")[0]))


def without_opening(message: str) -> str:
    """Drops a first clause that only announces the error which follows it."""
    if (match := _RUNTIME.match(message)) and match.end() < len(message):
        return message[match.end() :]
    if (match := _ATTEMPT.match(message)) and stands_alone(rest := message[match.end() :]):
        return _unenclosed(rest)
    for opening in (_SPEAKER, _ANNOUNCEMENT):
        match = opening.match(message)
        rest = message[match.end() :] if match and not _LIBRARYS_OWN.search(match[0]) else ""
        if stands_alone(rest):
            return _unenclosed(rest)
    if not (end := _CLAUSE_END.search(message, 0, 300)):
        return message
    clause, rest = message[: end.start()].strip(), message[end.end() :]
    if not (_CLAUSE.fullmatch(clause) and _FAILS.search(clause)) or _HAS_CODE.search(clause):
        return message
    # A lone "Failed" is how some libraries begin each of their own messages.
    is_whole = says_enough(rest.partition("\n")[0]) or _RAISES.match(rest) or _VARIANTS.match(rest)
    if not is_whole or clause == "Failed" or _ADVICE.match(rest):
        return message
    return _unenclosed(rest)


def without_afterthoughts(message: str) -> str:
    """Keeps what is added to a whole message from passing for the error, or for its code."""
    match = _ADDED_REASON.search(message, 0, 1_000)
    if match and not stands_alone(message[match.end() :]):
        opening = message[: match.start()]
        if not says_nothing(opening):
            return f"{opening[:-2]}: {message[match.end() :]}"
    return message.removesuffix(" (status code: 500)")


def stands_alone(text: str) -> bool:
    """Whether a reason names its cause, whatever was being attempted."""
    sentence = re.split(r"\. |\n", text[:300], maxsplit=1)[0]
    words = set(_OWN_WORD.findall(_ANY_CALLS_REASON.sub("", sentence).lower()))
    # "unknown model architecture: 'x'" is whole, since it goes on to name the culprit.
    needed = _FEW_WORDS if _NAMES_CULPRIT.search(sentence) else _WHOLE_REASON
    return len(words) >= needed and not _ADVICE.match(text)


def _unenclosed(text: str) -> str:
    return text[1:-1] if text[0] in "'\"" and text[-1] == text[0] else text
