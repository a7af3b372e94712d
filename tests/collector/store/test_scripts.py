"""How Lua functions become scripts, and what their arguments turn into."""

import re
import struct

import pytest

from tensortap_collector.store import scripts

_ECHO = """
local UNUSED = {
  'never linked',
}

local function describe(value) return type(value) .. ':' .. tostring(value) end

-- script: no-writes
local function echo(number, nothing, flag,
                    short, long, record)
  local packed = struct.pack(PAIR, 2 ^ 40, 'abcd')
  return {describe(number), describe(nothing), describe(flag), short, long, record.items[2],
    packed, PAIR_SIZE, WORDS[2]}
end

-- script: no-writes
local function misspelt() return NO_SUCH_CONSTANT end
"""
PAIR = struct.Struct(">Q4s")


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(scripts, "_constants", {})
    monkeypatch.setattr(scripts, "_declarations", lambda: list(scripts._parse(_ECHO)))
    scripts.define(PAIR=PAIR, WORDS=["a", b"it's\n\x001\\"])
    return scripts.load.__wrapped__


def test_arguments_arrive_by_name_with_their_types_and_constants_match_pythons(load, server):
    script, long = load("echo"), bytes(range(256)) * 20
    arguments = {"record": {"items": (1, "é")}, "long": long, "short": b"\xff\0"}
    arguments |= {"flag": False, "nothing": None, "number": 2.5}
    assert server.client.eval(script.source, 0, *script.encode(arguments)) == [
        *(b"number:2.5", b"nil:nil", b"boolean:false", b"\xff\0", long, "é".encode()),
        *(PAIR.pack(2**40, b"abcd"), PAIR.size, b"it's\n\x001\\"),
    ]
    assert "never linked" not in script.source


def test_a_batch_without_issues_does_not_pay_for_the_functions_that_count_them():
    assert "count_issue" in scripts.load("add_batches").source
    assert "count_issue" not in scripts.load("add_batches", ("issues",)).source


def test_a_mistake_is_refused_before_it_reaches_redis(load):
    with pytest.raises(TypeError, match="echo takes"):
        load("echo").encode({"number": 1})
    with pytest.raises(LookupError, match="no script named describe"):
        load("describe")
    with pytest.raises(LookupError, match="NO_SUCH_CONSTANT"):
        load("misspelt")
    with pytest.raises(ValueError, match="PAIR already has another value"):
        scripts.define(PAIR=1)
    with pytest.raises(ValueError, match="only `local` declarations"):
        list(scripts._parse("function forgotten() end\n"))


def test_every_script_compiles_and_declares_each_function_before_calling_it(server):
    shared = {name for each in scripts._declarations() for name in each.names}
    for name in scripts.script_names():
        script = scripts.load(name)
        assert server.client.script_load(script.source) == script.sha1
        code = scripts._NOT_CODE.sub(" ", script.source)
        for called in shared.intersection(re.findall(r"(?<![\w.:])(\w+)\(", code)):
            first_use = re.search(rf"(local (function )?)?(?<![\w.:]){called}( =|\()", code)
            assert first_use[1], f"{name} calls {called}, which is declared too late"
