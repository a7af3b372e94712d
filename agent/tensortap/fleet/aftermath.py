"""Makes one issue of a death in a replica, and of the errors that it causes in the survivors.

Those errors are sent and not counted. Their requests, and all that are in flight, join the issue
of the death: the process that died cannot name them.
"""

import re
from collections.abc import Sequence

from tensortap._base import clock
from tensortap._base.guard import guard
from tensortap._base.records import Attributes, LogRecord, Severity
from tensortap._core import failure
from tensortap._core.agent import Agent
from tensortap._core.backlog import backlog
from tensortap._core.rate_limiter import FailedRequest, Identity, TokenBucket
from tensortap._delivery.spool import deaths
from tensortap._delivery.spool.deaths import Death, Deaths
from tensortap._delivery.spool.directory import Directory, Root
from tensortap_proto import attributes as names
from tensortap_proto import replicas
from tensortap_proto.issue_kinds import IssueKind

_LOOKS, _LOOKS_PER_SECOND = 50, 20  # at the spool, so that a storm of errors stays cheap
# As Gloo, the rendezvous store and NCCL say that a rank is gone.
_LOST_PEER = re.compile(
    r"gloo.*(?:Connection (?:closed|reset) by peer|Broken pipe)"
    r"|Connection was likely closed|remote process exited"
)


class Aftermath:
    """One process's view of the deaths in its server, through the spool that they share."""

    def __init__(self, agent: Agent, replica: str, root: Root, own: Directory) -> None:
        self._agent, self._root, self._own = agent, root, own
        self._server = replicas.server_of(replica)
        self._deaths = Deaths(root, self._server)
        self._looks = TokenBucket(_LOOKS, _LOOKS_PER_SECOND, is_crowded=lambda: False)
        self._death: Death | None = None
        self._attributed: Death | None = None  # the last that got the requests in flight

    def look(self) -> None:
        """Call it before the requests in flight fail, if that may happen with no error reported."""
        self._death = death = self._deaths.recent()
        if death and death != self._attributed:
            self._attributed = death
            backlog.catch_up()
            sources = self._agent.requests.in_progress
            self._name([(one, trace) for source in sources for one, _, trace in source()])

    def explains(
        self, attributes: Attributes, error: BaseException | None, requests: Sequence[FailedRequest]
    ) -> bool:
        """Whether an error follows from a death. A verdict or an anomaly never does."""
        if names.FINGERPRINT in attributes or names.ANOMALY_KIND in attributes:
            return False
        with guard:
            if self._looks.take():
                self.look()
            if (death := self._death) and death.fingerprint:
                self._name(requests)
                return True
            # A rank that ends by an exception has reported it, and the others may have their own.
            if death:
                return error is not None and bool(_LOST_PEER.search(failure.whole_text(error)))
            if attributes.get(names.ERROR_UNCAUGHT) == "main":
                deaths.leave_note(self._root.path, self._server, Death(self._own.path.name))
        return False

    def _name(self, requests: Sequence[FailedRequest]) -> None:
        if requests and (death := self._death) and death.fingerprint:
            attributes: Attributes = {
                names.CATEGORY: "tensortap",
                names.ISSUE_KIND: IssueKind.CRASH.value,
                names.FINGERPRINT: death.fingerprint,
            }
            sample = LogRecord(clock.now_ns(), Severity.ERROR, death.title, attributes)
            identity = Identity(hash(death), death.title, "a crash")
            self._agent.recorder.errors.limiter.add_requests(identity, sample, requests)
