"""Real Redis processes for tests: one server, a Cluster with replicas, or a pair under Sentinel."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

# A replica starts to copy at once, and is eligible for election as soon as it has.
_REPLICATION = ("--repl-diskless-sync-delay", "0", "--repl-ping-replica-period", "1")


class RedisServer:
    """A Redis process for a `with` block, on a Unix socket, or with `tcp` a loopback port.

    `options` are redis-server's own arguments. `kill` then `start` is a crash and a restart,
    which keeps the data only with `"--appendonly", "yes"`. TEST_REDIS_SERVER names another
    program for all tests, such as valkey-server.
    """

    def __init__(self, *options, tcp=False, password=None, program=None, config=""):
        # Not pytest's tmp_path, which can be too long for a socket's name.
        self.folder = Path(tempfile.mkdtemp(prefix="redis-"))
        (self.folder / "redis.conf").write_text(config)
        self._options = (*options, *(("--requirepass", password) if password else ()))
        self._program = program or os.environ.get("TEST_REDIS_SERVER")
        self._process = None
        self._socket = self.folder / "redis.sock"
        self.port = free_port() if tcp else 0
        self.url = f"redis://127.0.0.1:{self.port}" if tcp else f"unix://{self._socket}"
        self.replicas = []
        self.client = redis.Redis(
            unix_socket_path=str(self._socket),
            password=password,
            protocol=2,
            retry=Retry(NoBackoff(), 1),
        )

    @property
    def pid(self):
        return self._process.pid

    @property
    def is_master(self):
        return self.client.info("replication")["role"] == "master"

    def spent(self):
        """Bytes, by Redis's own account of every key."""
        return sum(self.client.memory_usage(key, samples=0) for key in self.client.scan_iter())

    def start(self):
        program = shutil.which(self._program or "redis-server") or shutil.which("valkey-server")
        assert program, "the tests need redis-server on PATH"
        log = self.folder / "redis.log"
        self._process = subprocess.Popen(
            [
                *(program, self.folder / "redis.conf", *self._options),
                *("--bind", "127.0.0.1", "--port", str(self.port)),
                *(() if "--sentinel" in self._options else ("--save", "")),
                *("--unixsocket", self._socket, "--dir", self.folder, "--logfile", log),
            ]
        )

        def answers():
            assert self._process.poll() is None, log.read_text()
            with contextlib.suppress(redis.ConnectionError):
                return self.client.ping()

        _wait_until(answers)

    def kill(self):
        self.client.close()
        if self._process:
            self._process.kill()
            self._process.wait()

    def wait_for_replicas(self):
        """Returns when every replica has all that this master had when it was called."""
        offset = self.client.info("replication")["master_repl_offset"]

        def has_it(replica):
            link = replica.client.info("replication")
            return link.get("master_link_status") == "up" and link["slave_repl_offset"] >= offset

        _wait_until(lambda: all(map(has_it, self.replicas)))

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.kill()
        shutil.rmtree(self.folder)


@contextlib.contextmanager
def redis_cluster(masters=3, *options, replicas=0, node_timeout=1.0, password=None):
    """Yields the masters, which share the slots equally. Any one's `url` opens the Cluster.

    Each has `replicas` servers in its `replicas`. A master that is silent for `node_timeout`
    seconds is replaced by one of them.
    """
    if replicas:
        options += (*_REPLICATION, "--cluster-node-timeout", str(int(node_timeout * 1000)))
    with contextlib.ExitStack() as stack:
        nodes, buses = [], []
        for n in range(masters * (1 + replicas)):
            buses.append(str(free_port()))
            arguments = ("--cluster-enabled", "yes", "--cluster-port", buses[n], *options)
            node = stack.enter_context(RedisServer(*arguments, tcp=True, password=password))
            if n < masters:
                slots = (16384 * n // masters, 16384 * (n + 1) // masters - 1)
                _cluster(node, "ADDSLOTSRANGE", *slots)
            _cluster(node, "SET-CONFIG-EPOCH", n + 1)
            for other, bus in zip(nodes, buses, strict=False):  # gossip alone takes seconds
                _cluster(node, "MEET", "127.0.0.1", other.port, bus)
            nodes.append(node)
        for n, replica in enumerate(nodes[masters:]):
            master = nodes[n % masters]
            master.replicas.append(replica)
            _replicate(replica, _cluster(master, "MYID"))

        def knows_all(node):
            roles = _cluster(node, "NODES").count(b"slave")
            return roles == masters * replicas and _is_up(node)

        _wait_until(lambda: all(map(knows_all, nodes)))
        for master in nodes[:masters]:
            master.wait_for_replicas()
        yield nodes[:masters]


@contextlib.contextmanager
def redis_sentinel(*options, password=None, down_after=0.5):
    """Yields a `redis+sentinel://` URL, the master, with one replica, and their Sentinel."""
    options += (*_REPLICATION, *(("--masterauth", password) if password else ()))
    with contextlib.ExitStack() as stack:
        master = stack.enter_context(RedisServer(*options, tcp=True, password=password))
        options += ("--replicaof", "127.0.0.1", str(master.port))
        replica = stack.enter_context(RedisServer(*options, tcp=True, password=password))
        master.replicas.append(replica)
        master.wait_for_replicas()
        config = (
            f"sentinel monitor main 127.0.0.1 {master.port} 1\n"
            f"sentinel down-after-milliseconds main {int(down_after * 1000)}\n"
            "sentinel failover-timeout main 2000\n"
        ) + (f"sentinel auth-pass main {password}\n" if password else "")
        sentinel = stack.enter_context(RedisServer("--sentinel", tcp=True, config=config))
        _wait_until(
            lambda: any(
                known.get("master-link-status") == "ok"
                for known in sentinel.client.sentinel_slaves("main")
            )
        )
        login = f":{password}@" if password else ""
        yield f"redis+sentinel://{login}127.0.0.1:{sentinel.port}/main", master, sentinel


def fail_over(master, *, replicated=False):
    """Kills a master of a Cluster or under Sentinel, and returns the replica that is elected.

    `replicated` first lets the replicas catch up. `master.start()` brings it back as a replica.
    """
    if replicated:
        master.wait_for_replicas()
    master.kill()
    _wait_until(lambda: any(replica.is_master for replica in master.replicas))
    return next(replica for replica in master.replicas if replica.is_master)


@contextlib.contextmanager
def moving_slot(slot, source, target):
    """Moves a slot as `redis-cli --cluster reshard` does. The block runs with half of it moved."""

    def move(count):
        keys = _cluster(source, "GETKEYSINSLOT", slot, count)
        source.client.execute_command(
            "MIGRATE", "127.0.0.1", target.port, "", 0, 5000, "KEYS", *keys
        )

    count, target_id = _cluster(source, "COUNTKEYSINSLOT", slot), _cluster(target, "MYID")
    _cluster(target, "SETSLOT", slot, "IMPORTING", _cluster(source, "MYID"))
    _cluster(source, "SETSLOT", slot, "MIGRATING", target_id)
    move(count // 2)
    yield
    move(count)
    for node in (target, source):
        _cluster(node, "SETSLOT", slot, "NODE", target_id)


def free_port():
    """A port left in TIME_WAIT, so for a minute only a server that asks for its number gets it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
        with socket.create_connection(address):
            probe.accept()[0].close()
    return address[1]


def _cluster(node, *arguments):
    return node.client.execute_command("CLUSTER", *arguments)


def _is_up(node):
    return b"cluster_state:ok" in _cluster(node, "INFO")


def _replicate(replica, master_id):
    def accepted():
        with contextlib.suppress(redis.ResponseError):  # until it has met the master
            return _cluster(replica, "REPLICATE", master_id)

    _wait_until(accepted)


def _wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "Redis did not become ready"
        time.sleep(0.01)
