"""A stand-in for nvidia-ml-py, on a host with three GPUs."""

import ctypes
from collections import deque
from types import SimpleNamespace

GPUS = ["GPU-a", "GPU-b", "GPU-c"]
NOT_SUPPORTED, NO_PERMISSION, LOST = 3, 4, 15
# All that decide which GPU a worker takes for its own.
VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"),
    *("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK"),
    *("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
)
_NO_INSTANCE = 0xFFFFFFFF
_BUSY = {
    **{"utilization": 97, "reasons": 0x4, "clocks": {1: 1755, 2: 2619}},
    **{"milliwatts": 698_400, "limit": 700_000, "generation": 5, "width": 16, "replays": 2},
    **{"links": (1,) * 18, "fields": {161: 1, 162: 0}, "processes": {4242: 3 << 30}},
}


class NVMLError(Exception):
    def __init__(self, value=NOT_SUPPORTED):
        self.value = value


def fail(*arguments):
    raise NVMLError


def fake_nvml(*, uuids=GPUS, models=("H100",) * 3, errors=(), mig=()):
    """`mig` has the UUIDs of the first GPU's instances, and `errors` NVML's code by GPU index.

    Append (GPU index, code) to its `xids`, with a MIG instance's two ids if it is one's.
    `registered` holds the UUIDs that are listened to. `state` has each GPU's figures, by index.
    """
    xids, registered, errors, devices = deque(), set(), dict(errors), [*uuids, *mig]

    state = [dict(_BUSY) for _ in uuids]

    def figure(name):
        return lambda device: state[card(device)][name]

    def link_state(device, link):
        links = state[card(device)]["links"]
        return links[link] if link < len(links) else fail()

    def field_values(device, fields):
        """Each field has a status of its own. `fields` has what every link counts."""
        known, found = state[card(device)]["fields"], []
        for field, _ in fields:
            value = SimpleNamespace(ullVal=known.get(field, 0))
            status = 0 if field in known else NOT_SUPPORTED
            found.append(SimpleNamespace(nvmlReturn=status, valueType=3, value=value))
        return found

    def handle(index):
        """A new pointer each time, as in the real bindings."""
        device = ctypes.c_void_p(index + 1)
        index_of(device)
        return device

    def index_of(device):
        if (index := device.value - 1) in errors:
            raise NVMLError(errors[index])
        return index if index < len(devices) else fail()

    def card(device):
        return index if (index := index_of(device)) < len(uuids) else fail()

    def wait(events, timeout):
        index, code, *instance = xids.popleft() if xids else fail()
        if uuids[index] not in registered:
            fail()
        gpu, compute = instance or (_NO_INSTANCE, _NO_INSTANCE)
        device = ctypes.c_void_p(index + 1)
        return SimpleNamespace(
            device=device, eventType=8, eventData=code, gpuInstanceId=gpu, computeInstanceId=compute
        )

    def memory(device):
        index_of(device)
        return SimpleNamespace(used=3 << 30, total=80 << 30)

    return SimpleNamespace(
        xids=xids,
        errors=errors,
        registered=registered,
        state=state,
        NVMLError=NVMLError,
        NVML_CLOCK_SM=1,
        NVML_CLOCK_MEM=2,
        NVML_NVLINK_MAX_LINKS=18,
        NVML_TEMPERATURE_GPU=0,
        NVML_VOLATILE_ECC=0,
        NVML_MEMORY_ERROR_TYPE_CORRECTED=0,
        NVML_MEMORY_ERROR_TYPE_UNCORRECTED=1,
        nvmlEventTypeXidCriticalError=8,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: len(uuids),
        nvmlDeviceGetHandleByIndex=handle,
        nvmlDeviceGetHandleByUUID=lambda id_: (
            handle(devices.index(id_)) if id_ in devices else fail()
        ),
        nvmlDeviceGetUUID=lambda device: devices[index_of(device)],
        nvmlDeviceGetName=lambda device: [*models, *mig][index_of(device)],
        nvmlSystemGetDriverVersion=lambda: "570.1",
        nvmlDeviceGetMemoryInfo=memory,
        nvmlDeviceGetTemperature=lambda device, sensor: (card(device), 61)[1],
        nvmlDeviceGetTotalEccErrors=lambda device, kind, counter: (card(device), (7, 1)[kind])[1],
        nvmlDeviceGetMaxMigDeviceCount=lambda device: 7 if mig and not card(device) else fail(),
        nvmlDeviceGetMigDeviceHandleByIndex=lambda device, index: handle(len(uuids) + index),
        nvmlDeviceGetDeviceHandleFromMigDeviceHandle=lambda device: handle(0),
        nvmlDeviceGetGpuInstanceId=lambda device: index_of(device) - len(uuids),
        nvmlDeviceGetComputeInstanceId=lambda device: 0,
        nvmlDeviceGetIndex=card,
        nvmlDeviceGetComputeRunningProcesses=lambda device: [
            SimpleNamespace(pid=pid, usedGpuMemory=used)
            for pid, used in figure("processes")(device).items()
        ],
        nvmlDeviceGetUtilizationRates=lambda device: SimpleNamespace(
            gpu=figure("utilization")(device)
        ),
        nvmlDeviceGetCurrentClocksEventReasons=figure("reasons"),
        nvmlDeviceGetCurrentClocksThrottleReasons=figure("reasons"),
        nvmlDeviceGetClockInfo=lambda device, kind: figure("clocks")(device)[kind],
        nvmlDeviceGetPowerUsage=figure("milliwatts"),
        nvmlDeviceGetEnforcedPowerLimit=figure("limit"),
        nvmlDeviceGetCurrPcieLinkGeneration=figure("generation"),
        nvmlDeviceGetCurrPcieLinkWidth=figure("width"),
        nvmlDeviceGetPcieReplayCounter=figure("replays"),
        nvmlDeviceGetNvLinkState=link_state,
        nvmlDeviceGetFieldValues=field_values,
        nvmlEventSetCreate=object,
        nvmlEventSetFree=lambda events: None,
        nvmlDeviceRegisterEvents=lambda device, kinds, events: registered.add(uuids[card(device)]),
        nvmlEventSetWait=wait,
    )
