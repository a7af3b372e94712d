"""A stand-in for nvidia-ml-py, on a host with three GPUs."""

import ctypes
from collections import deque
from types import SimpleNamespace

GPUS = ["GPU-a", "GPU-b", "GPU-c"]


class NVMLError(Exception):
    pass


def fail(*arguments):
    raise NVMLError


def handle(index):
    """A new pointer each time, as in the real bindings."""
    return ctypes.c_void_p(index + 1) if index < len(GPUS) else fail()


def fake_nvml():
    """Append (GPU index, code) to its `xids`. `registered` holds the UUIDs that are listened to."""
    xids, registered = deque(), set()

    def uuid_of(device):
        return GPUS[device.value - 1]

    def wait(events, timeout):
        index, code = xids.popleft() if xids else fail()
        if GPUS[index] not in registered:
            fail()
        return SimpleNamespace(device=handle(index), eventType=8, eventData=code)

    return SimpleNamespace(
        xids=xids,
        registered=registered,
        NVMLError=NVMLError,
        NVML_TEMPERATURE_GPU=0,
        NVML_VOLATILE_ECC=0,
        NVML_MEMORY_ERROR_TYPE_CORRECTED=0,
        NVML_MEMORY_ERROR_TYPE_UNCORRECTED=1,
        nvmlEventTypeXidCriticalError=8,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: len(GPUS),
        nvmlDeviceGetHandleByIndex=handle,
        nvmlDeviceGetHandleByUUID=lambda uuid: handle(GPUS.index(uuid)) if uuid in GPUS else fail(),
        nvmlDeviceGetUUID=uuid_of,
        nvmlDeviceGetName=lambda device: "H100",
        nvmlSystemGetDriverVersion=lambda: "570.1",
        nvmlDeviceGetMemoryInfo=lambda device: SimpleNamespace(used=3 << 30, total=80 << 30),
        nvmlDeviceGetTemperature=lambda device, sensor: 61,
        nvmlDeviceGetTotalEccErrors=lambda device, kind, counter: (7, 1)[kind],
        nvmlEventSetCreate=object,
        nvmlEventSetFree=lambda events: None,
        nvmlDeviceRegisterEvents=lambda device, kinds, events: registered.add(uuid_of(device)),
        nvmlEventSetWait=wait,
    )
