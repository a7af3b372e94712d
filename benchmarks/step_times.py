"""How well step times at equal load are told apart, on the times in tests/data/step_times.

Each model's recorded steps are shared out 40 times between a light and a heavy replica, by tokens
or by context. Both are sound, so the true factor is 1. A slowdown of 1.3 counts as told when the
interval, scaled by that, lies above 1.
"""

import random
from statistics import mean

from tensortap_collector.analyze.step_times import Ratio, merge, ratio
from tests.support.step_times import MODELS, recorded, summarised, unlike_traffic


def main() -> None:
    print("model, clock: plain means; factor; intervals without 1; 1.3 told")
    for model in MODELS:
        for clock in ("cpu_seconds", "seconds"):
            plain, found = [], []
            for seed in range(40):
                part, chance = ("tokens", "context")[seed % 2], random.Random(seed)
                light, heavy = unlike_traffic(recorded(model, clock), part, chance)
                plain.append(mean(r.seconds for r in heavy) / mean(r.seconds for r in light))
                one = ratio(merge([summarised(heavy)]), merge([summarised(light)]))
                assert isinstance(one, Ratio), one
                found.append(one)
            factors = [one.factor for one in found]
            print(
                f"{model}, {clock}: {min(plain):.2f} to {max(plain):.2f};",
                f"{min(factors):.2f} to {max(factors):.2f};",
                f"{sum(not one.low <= 1 <= one.high for one in found)};",
                sum(1.3 * one.low > 1 for one in found),
            )


if __name__ == "__main__":
    main()
