from typer.testing import CliRunner

from tensortap_collector.cli.app import app
from tests.support.heartbeats import beat, heartbeat
from tests.support.releases import HOUR, served

OLD, NEW = "9c925d64" * 5, "b968826d" * 5


def roll_out(collector, service, odd):
    name = f"org/{service}"
    for worker, model in {
        "a": served(odd, name=name, age=2 * HOUR),
        "b": served(OLD, name=name, age=HOUR),
        "c": served(NEW, name=name, checksums=(1, 2, 4), dtype="float16", seconds=0.03),
    }.items():
        beat(collector, heartbeat(worker, service=service, models=[model]))


def test_the_fleet_leads_to_the_latest_two_versions_and_others_can_be_picked(page, collector):
    roll_out(collector, "picked", "<b>3</b>")
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto("/fleet?service=picked")
    with page.expect_navigation():
        page.get_by_role("link", name="compare", exact=True).first.click()
    assert page.inner_text("#sentence") == (
        "Version b968826db968 is worse than 9c925d649c92 in step time."
    )
    assert page.inner_text("#weights tbody").strip() == "h.2.weight"
    assert page.inner_text("#settings tbody").split() == ["model.dtype", "float32", "float16"]
    assert page.locator("html").evaluate("page => page.scrollWidth") == 390
    with page.expect_navigation():
        page.get_by_label("New version").select_option("<b>3</b>")
    assert page.inner_text("#sentence").startswith("Version <b>3</b> is like ")

    wrong = collector.client.get("/compare", params={"service": "picked", "b": "v7"})
    assert (wrong.status_code, NEW in wrong.text, "<select" in wrong.text) == (404, True, True)


def test_the_command_ends_in_the_sentence(collector):
    def run(*versions):
        arguments = ["compare", "org/typed", *versions, "--url", collector.url]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    roll_out(collector, "typed", "3\x1b[31m")
    lines = run("9c9", "b96").output.splitlines()
    assert "model.dtype: float32 -> float16" in lines
    assert lines[-1] == "Version b968826db968 is worse than 9c925d649c92 in step time."
    assert r"3\x1b[31m" in run("3", "b96").output
    unknown = run("9c9", "v7")
    assert (unknown.exit_code, f"{OLD}, {NEW}" in unknown.output) == (4, True)
