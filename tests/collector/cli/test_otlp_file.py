"""OTLP/JSON files, as tools write them and people save them."""

import gzip
import io
import json

import pytest

from tensortap_collector.cli.files import otlp_file
from tensortap_collector.cli.files.otlp_file import Entry, Problem, is_otlp, line_for, read_entries
from tests.support.batches import anomaly, batch, log

BATCHES = [batch(anomaly("h.3")), batch(log("naïve \u2028 message", trace=7))]
ORIGIN = "ab" * 16
LINES = [line_for(each, ORIGIN).decode() for each in BATCHES]
DOCUMENTS = [json.loads(line) for line in LINES]
TEXT = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in DOCUMENTS)


def read(content):
    source = io.BufferedReader(io.BytesIO(content))
    if content.startswith(b"\x1f\x8b"):
        source = gzip.GzipFile(fileobj=source)
    assert is_otlp(source)
    return list(read_entries(source))


SAVED = {
    "clean": TEXT.encode(),
    "bom-crlf": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.encode("utf-16"),
    "blank-lines": ("\n \n" + TEXT.replace("\n", "\n\n\t\n")).encode(),
    "no-last-newline": TEXT.rstrip().encode(),
    "joined-with-boms": b"".join(line.encode("utf-8-sig") for line in LINES),
    "joined-without-newlines": TEXT.replace("\n", "").encode(),
    "gzip": gzip.compress(TEXT.encode("utf-8-sig"), mtime=0),
    "indented": "\n".join(json.dumps(d, indent=2, sort_keys=True) for d in DOCUMENTS).encode(),
    "array": json.dumps(DOCUMENTS, indent=1).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_however_a_file_was_saved_it_gives_the_same_batches(form):
    found = [(entry.batch.data, entry.origin) for entry in read(SAVED[form])]
    assert found == [(each.data, ORIGIN) for each in BATCHES]


def test_an_edited_line_no_longer_stands_for_its_origin():
    (entry,) = read(LINES[0].replace("gpt2", "gpt3").encode())
    assert entry.origin is None


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (LINES[0][:90].encode(), "cut short|not valid JSON"),
        (b"Exported 3 spans.", "not valid JSON"),
        (b'{"name": "step"}', "it has no resourceSpans"),
        (b"7", "it has no resourceSpans"),
        (b'{"resourceSpans": 7}', "not OTLP/JSON"),
        (b'{"resourceSpans": [{"scopeSpans": [{"spans": [{"spanId": "+g=="}]}]}]}', "hexadecimal"),
        (b'{"resourceSpans": [{"instrumentationLibrarySpans": []}]}', "rename"),
        ('{"resourceLogs": [{"schemaUrl": "é"}]}'.encode("cp1252"), "not UTF-8"),
        (b"[" * 100_000, "nesting"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_named_and_its_neighbours_are_read(line, reason):
    first, problem, last = read(LINES[0].encode() + b"\n" + line + b"\n" + LINES[1].encode())
    assert (first.line, problem.line, last.line) == (1, 3, 4)
    assert any(part in problem.reason for part in reason.split("|"))


def test_a_gzip_file_that_was_cut_short_gives_up_its_complete_lines():
    packed = gzip.compress(TEXT.encode() * 50, compresslevel=0)
    *entries, problem = read(packed[: -len(TEXT) // 8])
    assert [type(entry) for entry in entries] == [Entry] * 99
    assert problem == Problem(100, "cut short: the gzip data breaks off")


def test_a_request_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(otlp_file, "MAX_BYTES", 100)
    for content in (SAVED["clean"], SAVED["indented"]):
        (problem,) = read(content)
        assert problem.reason.startswith("too big")
