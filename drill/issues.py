"""All that the drill learns of tensortap, which is what its JSON API tells any user."""

import datetime
import json
from pathlib import Path
from typing import Any

from drill.fleet import Replica
from drill.scoring import Issue
from tests.support.collector import wait_for

_PASSING = {"slow", "slow_version", "stuck"}  # the reasons for ill health that end by themselves


class Api:
    """Reads the collector's issues and replicas."""

    def __init__(self, collector: Any) -> None:
        self._collector = collector

    def listed(self) -> list[dict[str, Any]]:
        """The issues that are not resolved."""
        return list(self._collector.api("issues", status="open,regressed")["issues"])

    def take(self, since: float, copy: Path) -> list[Issue]:
        """Read the unresolved issues and resolve them, as an operator does after a repair.

        Their JSON goes into the file `copy`.
        """
        pages = []
        for listed in self.listed():
            path = f"issues/{listed['id']}"
            pages.append(self._collector.api(path))
            resolved = {"status": "resolved"}
            self._collector.client.post(f"/api/v1/{path}/status", json=resolved).raise_for_status()
        copy.write_text(json.dumps(pages, indent=1))
        return [_issue(page, since) for page in pages]

    def names(self, issue_id: str, replica: Replica) -> bool:
        """Whether the issue has blamed one of its workers since it was last resolved."""
        return bool(_workers(self._collector.api(f"issues/{issue_id}")) & self.workers(replica))

    def is_calm(self) -> bool:
        """Whether no replica is still taken for slow or stuck."""
        replicas = self._collector.api("replicas")["replicas"]
        return not any(why["code"] in _PASSING for one in replicas for why in one["reasons"])

    def workers(self, replica: Replica, rank: int | None = None) -> frozenset[str]:
        members = self._members(replica)
        return frozenset(one["id"] for one in members if rank is None or one["rank"] == str(rank))

    def model_process(self, replica: Replica, rank: int | None) -> int:
        (pid,) = (
            int(one["pid"])
            for one in self._members(replica)
            if not replica.is_vllm or (one["role"] == "rank" and one["rank"] == str(rank or 0))
        )
        return pid

    def _members(self, replica: Replica) -> list[dict[str, Any]]:
        def find() -> Any:
            pid = str(replica.server.process.pid)
            for one in self._collector.api("replicas", service=replica.service.value)["replicas"]:
                if any(str(member["pid"]) == pid for member in one["members"]):
                    return one["members"]
            return None

        return list(wait_for(find))


def _workers(page: dict[str, Any]) -> frozenset[str]:
    counted = page["blame_covers"]["breakdowns"].get("worker", {"values": []})["values"]
    return frozenset(one["value"] for one in counted)


def _issue(page: dict[str, Any], since: float) -> Issue:
    """An issue that has regressed counts only with what came after it was resolved."""
    samples = [
        one
        for one in page["samples"]
        if page["status"] == "open"
        or datetime.datetime.fromisoformat(one["time"]).timestamp() >= since
    ]
    featured = page["samples"][page["featured_sample"]]
    shown = featured if featured in samples or not samples else samples[0]
    return Issue(
        id=page["id"],
        service=page["service"],
        kind=page["kind"],
        title=page["title"],
        workers=_workers(page),
        layer=shown["tensor"] or "",
        text="\n".join(filter(None, (page["title"], shown["message"], shown["stack"]))),
        request_ids=frozenset(each for one in samples for each in one["request_ids"]),
    )
