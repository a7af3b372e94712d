"""Keeps errors in the stored issues that they had before a general grouping rule moved them.

Otherwise an upgrade would leave a muted or resolved issue behind, and announce its errors as new.

Two stored issues of one cause are never merged, and stay apart until one is evicted.
"""

from tensortap_collector.analyze.facts import Facts
from tensortap_collector.analyze.occurrences import issues_of_sample
from tensortap_collector.store import Store

_MAX_ABSENT = 50_000


class EarlierIssues:
    """Asks the store once about each earlier id that a batch's errors have."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._absent: set[str] = set()
        # For each stored one, the ids that its sample has today. An issue that held several causes
        # goes on with that one alone.
        self.causes: dict[str, set[str]] = {}

    async def learn(self, facts: Facts) -> bool:
        """Whether some of the facts belong to an earlier issue, so that they must be read again."""
        moved = {
            (finding.earlier_id, finding.issue_id)
            for issue in facts.issues
            for finding in issue.findings
            if finding.earlier_id and finding.earlier_id != finding.issue_id
        }
        if unknown := {earlier for earlier, _ in moved} - self.causes.keys() - self._absent:
            samples = await self._store.issues.samples(unknown)
            self.causes |= {key: issues_of_sample(*sample) for key, sample in samples.items()}
            if len(self._absent) > _MAX_ABSENT:
                self._absent.clear()
            self._absent |= unknown - samples.keys()
        return any(today in self.causes.get(earlier, ()) for earlier, today in moved)
