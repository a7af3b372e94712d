"""How the commands that listen get from their options to a running server."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tensortap_collector.cli.failure import Exit, fail, note
from tensortap_collector.cli.variables import unknown_variables

if TYPE_CHECKING:
    from tensortap_collector.settings import ListenerSettings

S = TypeVar("S", bound="ListenerSettings")


def serve(run: Callable[[S], None], model: type[S], config: Path | None, **flags: object) -> None:
    from tensortap_collector.settings import StartupError, load  # slow to import

    for sentence in unknown_variables():
        note(sentence)
    try:
        settings = load(model, config, **flags)
    except StartupError as error:
        fail(str(error), Exit.USAGE)
    try:
        run(settings)
    except StartupError as error:
        fail(str(error))
