import io

import pytest

from tensortap_collector.cli.issue import sparkline
from tensortap_collector.cli.output import Terminal
from tensortap_collector.cli.tensors import _trend


@pytest.mark.parametrize(("encoding", "line"), [("utf-8", "▁·█"), ("ascii", ":.#")])
def test_trends_are_drawn_with_characters_that_the_terminal_has(encoding, line):
    terminal = Terminal()
    terminal.file = io.TextIOWrapper(io.BytesIO(), encoding)
    assert sparkline(terminal, [1, 0, 100], 3) == line
    assert _trend(terminal, [{"absmax": one} for one in (1, None, 100)]).plain == line
