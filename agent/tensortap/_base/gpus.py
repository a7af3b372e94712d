"""Which GPUs are this process's, found through NVML, which does not initialise CUDA.

NVML numbers every GPU of the host by its bus. CUDA numbers those that it may use, fastest first.
Where the one cannot be matched to the other, no GPU is named.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensortap._base import env
from tensortap_proto import attributes as names

_NO_PERMISSION = 4  # NVML's code for a GPU outside the process's cgroup, which CUDA does not count

# The UUIDs of the GPUs on which tensors have been probed. These are certain, and beat any guess.
probed: set[str] = set()


class Device(NamedTuple):
    """A GPU or a MIG instance. Its handle lasts until NVML is shut down."""

    uuid: str
    model: str
    handle: Any


class Visible(NamedTuple):
    """What CUDA shows this process, in the order of CUDA_VISIBLE_DEVICES."""

    devices: list[Device | None]  # None for one that cannot be identified
    is_ordered: bool  # whether that is known to be CUDA's order


@dataclass(slots=True)
class Assignment:
    """A worker's GPUs, which may become known long after `init`. Forked children inherit it."""

    uuids: list[str]  # of its own GPU, or else of each that may be its own
    is_certain: bool = False
    is_named_by_user: bool = False

    def settle(self, uuids: list[str]) -> None:
        """For an engine, which knows."""
        self.uuids, self.is_certain = uuids, True

    def current(self) -> tuple[list[str], bool]:
        """Return the UUIDs, and whether the resource should follow them."""
        is_certain = self.is_certain or bool(probed)
        return sorted(probed.copy()) or self.uuids, is_certain and not self.is_named_by_user


def attributes(nvml: Any, own: Device | None) -> dict[str, str | None]:
    """Those of a worker's resource."""
    if own is None:
        return dict.fromkeys([names.GPU_ID, names.GPU_MODEL, names.GPU_DRIVER])
    driver = os.fsdecode(nvml.nvmlSystemGetDriverVersion())
    return {names.GPU_ID: own.uuid, names.GPU_MODEL: own.model, names.GPU_DRIVER: driver}


def note_probed(properties: Any) -> None:
    """`properties` are torch's, of a CUDA device."""
    if uuid := getattr(properties, "uuid", None):
        probed.add(f"GPU-{uuid}")


def visible(nvml: Any) -> Visible:
    cards = list(_cards(nvml))
    known = [card for card in cards if card]
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    # With a GPU in MIG mode, CUDA counts instances instead.
    is_ordered = len(cards) == 1 or (
        (by_bus or len({card.model for card in known}) == 1)
        and not any(_instances(nvml, card) for card in known)
    )
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return Visible([card and _as_used(nvml, card) for card in cards], is_ordered and all(cards))
    devices: list[Device | None] = []
    for item in map(str.strip, listed.split(",")):
        if item.startswith(("GPU-", "MIG-")):
            devices.append(find(nvml, item))
        elif item.isdecimal() and float(item) < len(cards):
            # CUDA may or may not count a GPU that does not answer.
            card = cards[int(item)] if is_ordered and all(cards[: int(item)]) else None
            devices.append(card and _as_used(nvml, card))
        else:
            break  # CUDA ignores everything from the first invalid entry on.
    if listed.replace(" ", "") == ",".join(map(str, range(len(cards)))) and not all(devices):
        return Visible([card and _as_used(nvml, card) for card in cards], is_ordered=False)
    return Visible(devices, is_ordered=True)


def own(shown: Visible) -> Device | None:
    """The only device, or the one that the launcher's numbering gives this process."""
    if len(shown.devices) == 1:
        return shown.devices[0]
    position = _position(len(shown.devices)) if shown.is_ordered else None
    return None if position is None or position >= len(shown.devices) else shown.devices[position]


def find(nvml: Any, uuid: str) -> Device | None:
    """Also takes what CUDA does: a UUID's beginning. torch calls a MIG instance `GPU-` too."""
    for spelling in dict.fromkeys([uuid, uuid.replace("GPU-", "MIG-", 1)]):
        with contextlib.suppress(nvml.NVMLError):
            return _as_used(nvml, _describe(nvml, nvml.nvmlDeviceGetHandleByUUID(spelling)))
    cards = [card for card in _cards(nvml) if card]
    devices = [*cards, *(each for card in cards for each in _instances(nvml, card))]
    matching = [each for each in devices if each.uuid.startswith(uuid)]
    return _as_used(nvml, matching[0]) if len(matching) == 1 else None


def card_of(nvml: Any, device: Device) -> Any:
    """The handle of the whole GPU. Only that has events, a temperature and ECC counts."""
    if device.uuid.startswith("MIG-"):
        return nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device.handle)
    return device.handle


def launcher_number(*variables: str) -> int | None:
    # These belong to the launcher, so an odd value is not ours to refuse.
    setting = env.first(*variables)
    digits = setting.value if setting else ""
    return int(digits) if digits.isdecimal() and len(digits) < 10 else None


def _position(gpus: int) -> int | None:
    if (rank := launcher_number("LOCAL_RANK")) is not None:  # PyTorch's convention is cuda:rank.
        return None if launcher_number("LOCAL_WORLD_SIZE", "WORLD_SIZE") == 1 else rank
    # Slurm and MPI only number a host's tasks, which may each have several GPUs.
    rank = launcher_number("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
    tasks = launcher_number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    if rank is None:
        per_task = env.first("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK")
        if per_task and "gpu" in "".join(per_task).lower():
            return None
        rank = launcher_number("SLURM_LOCALID")
        if counts := env.first("SLURM_STEP_TASKS_PER_NODE"):  # such as 8(x2),4
            each = {count.partition("(")[0] for count in counts.value.split(",")}
            return rank if each == {str(gpus)} else None
    if tasks is None:
        return rank or None  # Task 0 may be alone, as a batch script is.
    return rank if tasks == gpus else None


def _cards(nvml: Any) -> Iterator[Device | None]:
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            yield _describe(nvml, nvml.nvmlDeviceGetHandleByIndex(index))
        except nvml.NVMLError as error:
            if getattr(error, "value", None) != _NO_PERMISSION:
                yield None


def _instances(nvml: Any, card: Device) -> list[Device]:
    """The MIG instances of a GPU that this process may use."""
    found = []
    with contextlib.suppress(nvml.NVMLError, AttributeError):  # Few GPUs, and bindings, have MIG.
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card.handle)):
            with contextlib.suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(card.handle, index)
                found.append(_describe(nvml, handle))
    return found


def _as_used(nvml: Any, device: Device) -> Device:
    """A process that was given one MIG instance may know it by the whole GPU's number or UUID."""
    instances = [] if device.uuid.startswith("MIG-") else _instances(nvml, device)
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    instances = [each for each in instances if each.uuid in listed] or instances
    return instances[0] if len(instances) == 1 else device


def _describe(nvml: Any, handle: Any) -> Device:
    # Older bindings return bytes.
    uuid, model = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
    return Device(os.fsdecode(uuid), os.fsdecode(model), handle)
