import dataclasses
import subprocess
import sys

import pytest

import tensortap as tap
from tensortap.errors import ParserCode
from tests.support.collector import running_collector


def unsupported(node, operator="Gelu", code=ParserCode.UNSUPPORTED_NODE):
    return tap.Status(
        code,
        f"no kernel for '{node}'",
        file="/build/importers.cpp",
        line=41,
        function="importNode",
        node_index=0,
        node_name=node,
        operator=operator,
        input_name="hidden",
        function_stack=["Block", "Mlp"],
    )


def test_statuses_group_by_code_and_operator_and_their_page_shows_every_field():
    with running_collector() as collector:
        tap.init(service="llm", endpoint=collector.grpc)
        first = unsupported("/encoder/act")
        first.report()
        with pytest.raises(tap.StatusError), tap.event("session", "load"), tap.event("op", "parse"):
            raise tap.StatusError(unsupported("/pooler/dense"))
        tap.capture_exception(tap.StatusError(unsupported("Gelu")))
        unsupported("/encoder/act", operator="Mish").report()
        unsupported("/encoder/act", code=ParserCode.INVALID_NODE).report()
        assert tap.shutdown(20)

        issues = {issue["title"]: issue for issue in collector.api("issues")["issues"]}
        assert {title: issue["count"] for title, issue in issues.items()} == {
            "UNSUPPORTED_NODE in Gelu: no kernel for '/encoder/act'": 3,
            "UNSUPPORTED_NODE in Mish: no kernel for '/encoder/act'": 1,
            "INVALID_NODE in Gelu: no kernel for '/encoder/act'": 1,
        }
        issue_id = max(issues.values(), key=lambda issue: issue["count"])["id"]
        page = collector.api(f"issues/{issue_id}")
        command = [sys.executable, "-m", "tensortap_collector", "issues", issue_id]
        shown = subprocess.check_output([*command, "--url", collector.url], text=True, timeout=60)

    assert page["samples"][0]["error_status"] == dataclasses.asdict(first) | {
        "code": "UNSUPPORTED_NODE",
        "file": "importers.cpp",
        "function_stack": ["Block", "Mlp"],
    }
    nodes = {entry["value"] for entry in page["breakdowns"]["node"]["values"]}
    assert nodes == {"/encoder/act", "/pooler/dense", "Gelu"}
    assert {" ".join(line.split()) for line in shown.splitlines()} >= {
        "code UNSUPPORTED_NODE",
        "node /encoder/act",
        "node index 0",
        "operator Gelu",
        "input hidden",
        "functions Block > Mlp",
        "found at importers.cpp:41 in importNode",
    }
