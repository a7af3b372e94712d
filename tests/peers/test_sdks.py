"""Real errors, reported by the stock Go, Java and JavaScript SDKs, become the right issues.

Each program in programs/ calls seven failing functions for three requests each, with other values
every time. It records each error on two nested spans and in a log record. Its argument says
which signal it flushes first.
"""

import subprocess

import pytest

from tests.peers.servers import PEERS
from tests.support.collector import clean_environment, running_collector

PROGRAMS = {
    "go": [PEERS / "bin/failing"],
    "java": ["java", "-cp", f"{PEERS}/java:{PEERS}/java/lib/*", "Failing"],
    "javascript": ["node", PEERS / "javascript/failing.js"],
}
# What the issue of each function says, in its title or in `grouped_by`.
CAUSES = {
    "findAdapter": "was not found in the registry",
    "readWeights": "/no-such-folder/shard-",  # under a wrapper, as is the next in Go and Java
    "parseLimit": "many",
    "tokenize": "place: ",  # the same null dereference in two places
    "detokenize": "place: ",
    "pickToken": "place: ",  # the same bad index or length in two places
    "pickBlock": "place: ",
}


@pytest.fixture(scope="module")
def collector():
    with running_collector() as running:
        yield running


@pytest.mark.parametrize(
    ("language", "protocol", "compression", "first"),
    [
        ("go", "grpc", "none", "spans"),
        ("go", "grpc", "gzip", "logs"),
        ("java", "grpc", "gzip", "spans"),
        ("java", "http/protobuf", "none", "logs"),
        ("javascript", "grpc", "none", "spans"),
        ("javascript", "http/json", "gzip", "logs"),
        ("javascript", "http/protobuf", "none", "spans"),
    ],
)
def test_each_cause_is_one_issue_and_each_failure_counts_once(
    collector, language, protocol, compression, first
):
    service = f"{language}-{protocol}-{first}"
    address = collector.grpc if protocol == "grpc" else collector.http
    env = clean_environment(
        OTEL_SERVICE_NAME=service,
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://{address}",
        OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
        OTEL_EXPORTER_OTLP_COMPRESSION=compression,
        OTEL_NODE_RESOURCE_DETECTORS="env,host,process",  # none that asks a cloud's metadata
    )
    before = collector.api("status")["stored"]
    subprocess.run([*PROGRAMS[language], first], env=env, check=True, timeout=120)
    after = collector.api("status")["stored"]
    assert (after["spans"] - before["spans"], after["logs"] - before["logs"]) == (42, 21)

    issues = {
        issue["id"]: collector.api(f"issues/{issue['id']}")
        for issue in collector.api("issues", service=service)["issues"]
    }
    said = {id: f"{issue['title']} ({issue['grouped_by']})" for id, issue in issues.items()}
    for id, issue in issues.items():
        print(issue["count"], issue["requests"], said[id])  # pytest shows it when the test fails
    assert [(issue["count"], issue["requests"]) for issue in issues.values()] == [(3, 3)] * 7
    for function, words in CAUSES.items():
        met = [
            collector.api("issues", service=service, request_id=f"{function}-{n}")["issues"]
            for n in range(3)
        ]
        (id,) = {issue["id"] for (issue,) in met}
        assert words in said[id]
        assert function in said[id] or words != "place: "
