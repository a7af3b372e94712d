"""The faults. Each one runs under load, and checks that it really struck."""

from signal import SIGKILL, SIGTERM

from tests.chaos.ledger import count_occurrences
from tests.chaos.processes import pause, wait_until
from tests.support.redis_server import RedisServer, fail_over, redis_cluster

FAULTS = {}  # each with its row's label


def fault(label):
    def register(function):
        FAULTS[function] = label
        return function

    return register


@fault("the collector is away for {timings.outage:g} s")
def outage(rig):
    collector = rig.collector()
    rig.worker(collector)
    rig.calm()
    collector.stop()
    pause(rig.timings.outage)
    collector.start()


@fault("`kill -9` of the worker, in an outage")
def worker_killed(rig):
    worker, acknowledged = _end_worker_in_an_outage(rig, SIGKILL)
    worker.at_risk = range(acknowledged, worker.made)
    rig.crashes = 1


@fault("SIGTERM to the worker, in an outage")
def worker_terminated(rig):
    _end_worker_in_an_outage(rig, SIGTERM)


def _end_worker_in_an_outage(rig, how):
    """With the collector away, nothing but the spool can save a record."""
    collector = rig.collector()
    worker = rig.worker(collector)
    rig.calm()
    acknowledged = worker.flush()
    collector.stop()
    rig.calm()
    worker.die(how)
    collector.start()
    for _ in range(2):  # Both can adopt its spool, and only one should.
        rig.worker(collector)
    return worker, acknowledged


@fault("`kill -9` of the relay")
def relay_killed(rig):
    collector = rig.collector()
    relay = rig.relay(collector)
    worker = rig.worker(relay)
    for _ in range(rig.timings.rounds):
        rig.calm()
        # Now the relay's disk has the only copy of what it acknowledges, and the collector will
        # store the request in flight when nobody is left to hear of it.
        collector.freeze()
        pause(rig.timings.fault / 3)
        worker.flush()
        relay.stop(SIGKILL)
        collector.thaw()
        relay.start()


@fault("`kill -9` of the collector")
def collector_killed(rig):
    collector = rig.collector()
    worker = rig.worker(collector)
    for _ in range(rig.timings.rounds):
        _strand_batches_in_redis(rig, worker)
        collector.stop(SIGKILL)
        rig.destination.stalled = False
        collector.start()


@fault("`kill -9` of Redis")
def redis_killed(rig):
    collector = rig.collector()
    worker = rig.worker(collector)
    for _ in range(rig.timings.rounds):
        _strand_batches_in_redis(rig, worker)
        collector.kill_private_redis()
        rig.destination.stalled = False
        wait_until(collector.is_ready, "Redis to be back")


def _strand_batches_in_redis(rig, worker):
    """Some acknowledged batches are then in the middle of their export, and others wait."""
    before = rig.destination.stalled_requests
    rig.destination.stalled = True
    wait_until(lambda: rig.destination.stalled_requests > before, "an export to begin")
    rig.calm()
    worker.flush()


@fault("half of the acknowledgements are lost")
def acknowledgements_lost(rig):
    collector = rig.collector()
    proxy = rig.proxy(collector)
    rig.worker(proxy)
    rig.calm()
    proxy.losing = True
    pause(rig.timings.fault)
    wait_until(lambda: proxy.lost >= 8, "acknowledgements to be lost")
    proxy.losing = False
    wait_until(lambda: rig.read().repeated_batches, "a retry to be recognised")


@fault("the destination is down, then slow")
def destination_down_then_slow(rig):
    collector = rig.collector()
    rig.worker(collector)
    rig.calm()
    rig.destination.stop()
    pause(rig.timings.fault)
    wait_until(lambda: collector.metric("tensortap_export_retries_total"), "export to fail")
    before = len(rig.destination.arrivals("spans"))
    rig.destination.delay = rig.timings.fault / 3
    rig.destination.start()
    wait_until(lambda: len(rig.destination.arrivals("spans")) > before, "a slow export")
    pause(rig.timings.fault)
    rig.destination.delay = 0


@fault("Redis's byte budget is spent")
def budget_spent(rig):
    collector = rig.collector(retention_bytes="2MiB")
    rig.destination.stop()
    rig.worker(collector, padding=1500)
    wait_until(
        lambda: collector.metric("tensortap_export_disk_bytes") > 2 << 20,
        "more than the budget to move to the disk",
    )
    before = count_occurrences(collector)
    wait_until(lambda: count_occurrences(collector) > before, "an error to get through")
    pause(rig.timings.fault)
    rig.destination.start()


@fault("Redis is at its `maxmemory`")
def redis_out_of_memory(rig):
    redis = rig.own(RedisServer("--maxmemory-policy", "noeviction"))
    collector = rig.collector(redis=redis.url)
    rig.worker(collector)
    rig.calm()
    redis.client.config_set("maxmemory", 1)
    wait_until(lambda: not collector.is_ready(), "/readyz to say so")
    pause(rig.timings.fault)
    redis.client.config_set("maxmemory", 0)
    wait_until(collector.is_ready, "/readyz to recover")


@fault("a Cluster master fails over, under two collectors")
def cluster_failover(rig):
    # Long enough that a busy machine causes no election of its own.
    masters = rig.own(redis_cluster(3, replicas=1, node_timeout=4))
    collectors = [rig.collector(redis=master.url) for master in masters[:2]]
    workers = [rig.worker(collector) for collector in collectors]
    victim = rig.chance.choice(masters)
    rig.calm()
    replicated = [worker.flush() for worker in workers]
    victim.wait_for_replicas()
    pause(rig.chance.uniform(0.2, 1))
    for worker in workers:
        worker.flush()  # so that the master dies straight after an acknowledgement
    assert victim.is_master
    victim.kill()
    for worker, safe in zip(workers, replicated, strict=True):
        worker.at_risk, worker.errors_at_risk = range(safe, worker.count()), True
    fail_over(victim)
    for collector in collectors:
        wait_until(collector.is_ready, "the collectors to find the new master")
