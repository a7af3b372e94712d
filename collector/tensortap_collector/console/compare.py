"""The page that puts two versions of a model side by side."""

from collections import Counter

from starlette.requests import Request
from starlette.routing import Route

from tensortap_collector.analyze.releases import matching, names_of
from tensortap_collector.console.pages import Site, View, page
from tensortap_collector.query import compare
from tensortap_collector.query.params import BadParameter, NotFound, Parameters

_MAX_MODELS = 500


def routes(site: Site) -> list[Route]:
    return [page(site, "/compare", _compare)]


async def _compare(site: Site, request: Request) -> View:
    model, a, b, service = map(Parameters(request, *compare.PARAMETERS).text, compare.PARAMETERS)
    if not (model and service):
        counts = Counter(
            (key.model, key.service)
            for key in await site.store.fleet.releases.all_keys()
            if model in (None, key.model) and service in (None, key.service)
        )
        if len(counts) == 1:
            ((model, service),) = counts
        elif counts or not model:
            models = sorted(counts.items(), key=lambda item: (item[1] < 2, item[0]))
            listed = {"models": models[:_MAX_MODELS], "total": len(models)}
            return View("compare_models.html", {**listed, "a": a, "b": b})
    if not (releases := await site.store.fleet.releases.read(service=service, model=model)):
        raise await compare.unknown_model(site.store, model, service)

    keys = [one.key for one in releases]
    names = names_of(keys)

    def other_than(name: str) -> str | None:
        """The latest release that `name` does not stand for."""
        taken = [key for own in matching(name, keys) for key in own]
        return next((names[key] for key in reversed(keys) if key not in taken), None)

    b = b or (other_than(a) if a else names[keys[-1]])
    a = a or (b and other_than(b))
    found, problem, status = None, None, 200
    try:
        if a and b:
            found = await compare.compared(site.store, releases, a, b)
            a, b = found["a"]["name"], found["b"]["name"]
    except (BadParameter, NotFound) as error:  # Shown with the lists, to choose again.
        problem, status = str(error), 404 if isinstance(error, NotFound) else 400
    chosen = [name for name in (a, b) if name]
    values = {
        "model": model,
        "service": keys[0].service,
        "versions": list(dict.fromkeys([*reversed(list(names.values())), *chosen])),
        "a": a,
        "b": b,
        "found": found,
        "problem": problem,
    }
    return View("compare.html", values, status)
