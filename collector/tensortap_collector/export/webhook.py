"""Tells webhooks about new and regressed issues, in the form of Slack's incoming webhooks.

A message is a POST with `text` and `issues`. Each of those has `event` (`new` or `regressed`),
`event_id`, `id`, `title`, `kind`, `service`, `count`, `workers`, `blame` and `url`.
"""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import httpx

from tensortap_collector.store import Store, StoreError
from tensortap_collector.store.issue_parts import IssueStatus
from tensortap_collector.store.issues import IssueDetails
from tensortap_collector.store.webhooks import WebhookJob

log = logging.getLogger(__name__)

_PER_MESSAGE = 10
_TIMEOUT = 10
_LEASE = 60
_MAX_DELAY = 300
_GIVE_UP_AFTER = 24 * 3600
_MAX_QUOTE = 300
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'"})


async def notify(
    store: Store, urls: Sequence[str], *, public_url: str | None, pause: float = 1.0
) -> None:
    """Runs until cancelled. A webhook gets a message every `pause` seconds at most."""
    if not urls:
        await asyncio.Event().wait()
    logging.getLogger("httpx").setLevel(logging.WARNING)  # below that, it logs each URL
    urls = list(dict.fromkeys(urls))
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_repeat(functools.partial(store.webhooks.queue, urls), pause))
        for url in urls:
            tasks.create_task(_Webhook(store, url, public_url, pause).run())


async def _repeat(work: Callable[[], Awaitable[None]], pause: float) -> None:
    while True:
        try:
            await work()
        except StoreError as error:  # what was left undone is still in Redis
            log.debug("Webhooks wait for the store: %s", error)
        await asyncio.sleep(pause)


class _Webhook:
    """Sends one URL its jobs from the store's queue."""

    def __init__(self, store: Store, url: str, public_url: str | None, pause: float) -> None:
        self._store = store
        self._url = url
        self._host = httpx.URL(url).host  # the rest is a secret
        self._public_url = public_url
        self._pause = pause
        self._failures = 0

    async def run(self) -> None:
        trust_env = self._host not in _LOOPBACK  # a proxy's loopback is not ours
        async with httpx.AsyncClient(timeout=_TIMEOUT, trust_env=trust_env) as client:
            await _repeat(functools.partial(self._send_due, client), self._pause)

    async def _send_due(self, client: httpx.AsyncClient) -> None:
        queue = self._store.webhooks
        jobs, entries, pointless = [], [], []
        for job in await queue.take(self._url, count=_PER_MESSAGE, lease=_LEASE):
            details = await self._store.issues.details(job.issue_id)
            if details and _is_wanted(job, details):
                jobs.append(job)
                entries.append(_entry(job, details, self._public_url))
            else:
                pointless.append(job)
        await queue.settle(pointless, "dropped")
        if not jobs:
            return
        message = {"text": "\n\n".join(map(_paragraph, entries)), "issues": entries}
        try:
            async with (
                asyncio.timeout(_TIMEOUT),
                client.stream("POST", self._url, json=message) as response,
            ):
                status, asked = response.status_code, response.headers.get("retry-after", "")
        except (httpx.RequestError, TimeoutError) as error:
            await self._back_off(jobs, type(error).__name__, 0)
            return
        if httpx.codes.is_success(status):
            self._failures = 0
            await queue.settle(jobs, "sent")
        elif status in (408, 429) or status >= 500:
            wait = float(asked) if asked.isascii() and asked.isdecimal() else 0
            await self._back_off(jobs, f"HTTP {status}", wait)
        else:
            log.warning("The webhook at %s refused a message for good: HTTP %d", self._host, status)
            await queue.settle(jobs, "dropped")

    async def _back_off(self, jobs: Sequence[WebhookJob], reason: str, asked: float) -> None:
        if not self._failures:
            log.warning("The webhook at %s failed (%s); retrying", self._host, reason)
        delay = min(max(self._pause * 2 ** min(self._failures, 20), asked), _MAX_DELAY)
        self._failures += 1
        await self._store.webhooks.settle(jobs, "postponed", delay=delay)
        await asyncio.sleep(delay)


def _is_wanted(job: WebhookJob, details: IssueDetails) -> bool:
    is_muted = details.issue.state.status is IssueStatus.MUTED  # since the job was queued
    return not is_muted and time.time() - job.queued_at < _GIVE_UP_AFTER


def _entry(job: WebhookJob, details: IssueDetails, public_url: str | None) -> dict[str, Any]:
    issue = details.issue
    return {
        "event": "regressed" if job.episode else "new",
        "event_id": f"{issue.id}-{job.episode}",
        "id": issue.id,
        "title": issue.state.head.title,
        "kind": issue.state.head.kind,
        "service": issue.state.head.service,
        "count": issue.count,
        "workers": issue.workers,
        "blame": details.blame.sentence,
        "url": f"{public_url.rstrip('/')}/issues/{issue.id}" if public_url else None,
    }


def _paragraph(entry: dict[str, Any]) -> str:
    return (
        f"*{entry['event'].capitalize()} issue* in {_quote(entry['service'])}:"
        f" {_quote(entry['title'])}\n"
        f"{entry['count']:,} so far. {_quote(entry['blame'])}\n"
        + (entry["url"] or f"`tensortap issues {entry['id']}`")
    )


def _quote(text: str) -> str:
    """As code, so that what a worker sent can neither format, link nor mention."""
    line = " ".join(text.split()) or "-"
    shown = line if len(line) <= _MAX_QUOTE else line[: _MAX_QUOTE - 1] + "…"
    return f"`{shown.translate(_ESCAPES)}`"
