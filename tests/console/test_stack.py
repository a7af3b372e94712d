from tensortap_collector.console.stack import runs


def frame(path):
    return f'  File "{path}.py", line 1, in f\n    g()\n    ^^^\n'


def text_of(found):
    return "".join(f"{entry.line}\n{entry.source}" for run in found for entry in run.entries)


def test_library_frames_fold_but_for_the_innermost_and_no_line_is_lost():
    frames = frame("/app/serve") + "".join(frame(f"/v/site-packages/{n}") for n in range(7))
    stack = f"Traceback (most recent call last):\n{frames}IndexError: out of range\n"
    found = runs(stack)
    assert [(len(run.entries), run.folded) for run in found] == [
        *((1, False), (1, False)),
        (5, True),
        *((2, False), (1, False)),
    ]
    assert text_of(found) == stack


def test_another_languages_stack_is_left_as_it_is():
    stack = "java.lang.Error: no\n\tat a.b(C.java:1)\n\n  at /site-packages/x\n"
    (run,) = runs(stack)
    assert not run.folded
    assert text_of([run]) == stack
