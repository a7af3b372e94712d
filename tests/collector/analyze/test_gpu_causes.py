import random

import pytest

from tensortap_collector.analyze.gpu_causes import explain
from tensortap_proto.fleet_pb2 import Gpu, GpuReading, Heartbeat

CAPPED = {
    **{"utilization_percent": 97, "throttle_reasons": 0x4},
    **{"sm_clock_mhz": 1700, "memory_clock_mhz": 2619, "power_limit_watts": 700},
    **{"pcie_generation": 5, "pcie_width": 16, "nvlinks": 18},
}
IDLE = {
    "utilization_percent": 0,
    "throttle_reasons": 0x1,
    "sm_clock_mhz": 345,
    "pcie_generation": 1,
}
FAULTS = [
    ("gpu_thermal", {"throttle_reasons": 0x24, "sm_clock_mhz": 900}),
    ("gpu_thermal", {"throttle_reasons": 0x48}),
    ("gpu_power_brake", {"throttle_reasons": 0x88}),
    ("gpu_hardware_slowdown", {"throttle_reasons": 0x8}),
    ("gpu_power_limit", {"power_limit_watts": 350, "sm_clock_mhz": 1100}),
    ("gpu_clock", {"throttle_reasons": 0x2, "sm_clock_mhz": 1000}),
    ("gpu_clock", {"sm_clock_mhz": 1000}),
    ("gpu_clock", {"memory_clock_mhz": 1593}),
    ("gpu_pcie", {"pcie_width": 8}),
    ("gpu_pcie", {"pcie_generation": 3}),
    ("gpu_pcie", {"replays": 500}),
    ("gpu_nvlink", {"nvlinks": 17}),
    ("gpu_nvlink", {"errors": 500}),
]


def worker(uuid, *, model="H100", usual=None, replays=0, errors=0, **changes):
    """`replays` and `errors` are new ones at each reading."""
    readings = [
        GpuReading(pcie_replays=9000 + n * replays, nvlink_errors=n * errors, **CAPPED | changes)
        for n in range(4)
    ]
    return Heartbeat(gpus=[Gpu(uuid=uuid, model=model, index=2, readings=readings, usual=usual)])


def peers(**changes):
    return [worker(f"GPU-{n}", **changes) for n in range(3)]


def codes(culprit, others):
    return [cause.code for cause in explain(culprit, others)]


@pytest.mark.parametrize(("code", "changes"), FAULTS)
def test_a_fault_is_a_cause_only_where_the_peers_or_its_past_lack_it(code, changes):
    assert codes(worker("GPU-x", **changes), peers()) == [code]
    assert codes(worker("GPU-x", usual=CAPPED, **changes), []) == [code]
    assert codes(worker("GPU-x", usual=CAPPED, **changes), peers(**changes)) == []
    assert codes(worker("GPU-x", **changes), peers(model="A100")) == []
    assert codes(worker("GPU-x", **changes), peers(**IDLE)) == []


def test_a_cause_names_the_gpu_with_both_figures():
    (cause,) = explain(worker("GPU-x", power_limit_watts=350, sm_clock_mhz=1100), peers())
    assert cause.gpu == "GPU-x"
    assert cause.text == (
        "GPU 2 (GPU-x) is held to a power limit of 350 W against 700 W on its peers,"
        " and to 1100 MHz against 1700 MHz on its peers."
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (IDLE, {}),
        ({"sm_clock_mhz": 1400}, {"throttle_reasons": 0, "sm_clock_mhz": 1980}),
        ({"power_limit_watts": 500, "throttle_reasons": 0}, {}),
        ({"throttle_reasons": 0x20, "sm_clock_mhz": 1650}, {}),
        ({"replays": 3}, {}),
    ],
    ids=["idle", "larger batches", "a limit not reached", "warm", "a few replays"],
)
def test_what_sound_gpus_do_is_no_cause(ours, theirs):
    assert codes(worker("GPU-x", **ours), peers(**theirs)) == []


def test_one_odd_reading_or_a_counter_that_was_reset_is_no_cause():
    culprit = worker("GPU-x", replays=-2000)
    culprit.gpus[0].readings[-1].MergeFrom(GpuReading(throttle_reasons=0x48, sm_clock_mhz=400))
    assert codes(culprit, peers()) == []


def test_sound_gpus_under_changing_load_have_no_cause():
    chance = random.Random(0)

    def sound(uuid):
        quality = chance.uniform(0.96, 1.04)
        loads = [
            *({"sm_clock_mhz": int(1700 * quality * chance.uniform(0.95, 1.05))} for _ in range(2)),
            {"throttle_reasons": 0, "sm_clock_mhz": 1980, "utilization_percent": 60},
            IDLE,
        ]
        readings = [GpuReading(**CAPPED | chance.choice(loads)) for _ in range(4)]
        return Heartbeat(gpus=[Gpu(uuid=uuid, model="H100", readings=readings)])

    fleet = [sound(f"GPU-{n}") for n in range(500)]
    found = [explain(chance.choice(fleet), chance.sample(fleet, 3)) for _ in range(2000)]
    assert not any(found)
