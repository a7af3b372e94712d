"""Live settings: what operators have told running workers to change, until it expires."""

import json
import secrets
import struct
from dataclasses import dataclass

from google.protobuf import json_format

from tensortap_collector.store import scripts
from tensortap_collector.store.shard import Shard
from tensortap_proto.fleet_pb2 import Setting

MAX_SETTINGS = 200

_SETTING_TIMES = struct.Struct(">QQ")  # a setting's start and end

scripts.define(SETTING_TIMES=_SETTING_TIMES, MAX_SETTINGS=MAX_SETTINGS)


@dataclass(frozen=True, slots=True, kw_only=True)
class LiveSetting:
    """A setting for the workers that match whichever of service, worker and model it gives."""

    service: str
    worker: str
    setting: Setting
    created: int  # in milliseconds
    expires: int


class LiveSettings:
    """A short list on the first shard, which every collector reads to answer heartbeats."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    async def all(self) -> list[LiveSetting]:
        """Oldest first."""
        return await self._call("list_settings")

    async def add(
        self, setting: Setting, *, service: str, worker: str, seconds: float
    ) -> LiveSetting | None:
        """Gives it an id. Returns None when there are MAX_SETTINGS already."""
        fields = json_format.MessageToDict(setting, preserving_proto_field_name=True)
        entry = json.dumps({"service": service, "worker": worker, "setting": fields})
        lifetime = round(seconds * 1000)
        added = await self._call(
            "add_setting", id=secrets.token_hex(4), json=entry, lifetime_ms=lifetime
        )
        return added[0] if added else None

    async def remove(self, setting_id: str) -> LiveSetting | None:
        removed = await self._call("remove_setting", id=setting_id)
        return removed[0] if removed else None

    async def _call(self, function: str, **arguments: object) -> list[LiveSetting]:
        now, fields = await self._shard.call(function, **arguments)
        found = []
        for name, entry in zip(fields[::2], fields[1::2], strict=True):
            created, expires = _SETTING_TIMES.unpack_from(entry)
            stored = json.loads(entry[_SETTING_TIMES.size :])
            remaining = min(expires - now, 2**32 - 1)  # Redis's clock may have been set back
            setting = Setting(id=name.decode(), remaining_millis=remaining)
            json_format.ParseDict(stored["setting"], setting, ignore_unknown_fields=True)
            found.append(
                LiveSetting(
                    service=stored["service"],
                    worker=stored["worker"],
                    setting=setting,
                    created=created,
                    expires=expires,
                )
            )
        return sorted(found, key=lambda one: one.created)
