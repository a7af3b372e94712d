"""The public names, with their signatures and their docstrings' first sentences.

They are read from the source, since TensorRT's adapter cannot be imported without TensorRT.
"""

import ast
import copy
import importlib
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

from scripts.reference.markdown import code, sentence, table
from scripts.reference.source import Docstring, parse, tree

Definition = ast.FunctionDef | ast.ClassDef

MODULES = (
    "tensortap",
    "tensortap.logs",
    "tensortap.errors",
    "tensortap.models",
    "tensortap.profiler",
    "tensortap.testing",
    "tensortap.integrations.tensorrt",
)
# These take their options as `**keywords`, so only the second paragraph names them.
_WITH_KEYWORDS = {
    "tensortap.profiler.api.event": "Its keywords",
    "tensortap.logs.logger.Logger": "Its methods' keywords",
}
_ELSEWHERE = {"init": "settings.md#agent", "counters": "metrics.md#counters"}


def page() -> Iterator[str]:
    yield "# Python"
    yield "The manual writes `import tensortap as tap`. `help()` says more about each name."
    for module in MODULES:
        found = [definition(module, name) for name in _exported(module)]
        functions = [(home, node) for home, node in found if isinstance(node, ast.FunctionDef)]
        classes = [(home, node) for home, node in found if isinstance(node, ast.ClassDef)]
        yield f"## {module}"
        yield table(["function", "does"], (_function(*each) for each in functions))
        yield table(["class", "is"], (row for each in classes for row in _class(*each)))
        for _, node in functions:
            if node.name not in _ELSEWHERE and (entries := _doc(node).entries):
                yield f"### Options of {node.name}"
                rows = ((code(*each.names), sentence(each.text)) for each in entries)
                yield table(["option", "meaning"], rows)


def definition(module: str, name: str) -> tuple[str, Definition]:
    """The module that defines a name, and its definition there."""
    body = _tree(module).body
    for node in reversed(body):  # Overloads come before the function itself.
        if isinstance(node, Definition) and node.name == name:
            return module, node
    for each in ast.walk(_tree(module)):
        if isinstance(each, ast.ImportFrom) and name in (alias.name for alias in each.names):
            return definition(each.module or "", name)
    home = getattr(importlib.import_module(module), name).__module__  # a lazy export
    if home == module:
        raise LookupError(f"{module}.{name} is neither a function nor a class")
    return definition(home, name)


def _tree(module: str) -> ast.Module:
    spec = importlib.util.find_spec(module)
    assert spec is not None, module
    return tree(Path(spec.origin or ""))


def _exported(module: str) -> list[str]:
    (names,) = (
        ast.literal_eval(node.value)
        for node in _tree(module).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    )
    return [name for name in names if name[0] != "_" and f"{module}.{name}" not in MODULES]


def _doc(node: Definition) -> Docstring:
    return parse(ast.get_docstring(node))


def _about(module: str, node: Definition) -> str:
    doc = _doc(node)
    if not (subject := _WITH_KEYWORDS.get(f"{module}.{node.name}")):
        return doc.summary
    named = re.findall(r"`(\w+)[`=]", doc.paragraphs[1])
    keywords = code(*(name for name in named if name not in ("category", "logging")))
    return f"{doc.summary} {subject} are {keywords}, and any attribute."


def _function(module: str, node: ast.FunctionDef) -> tuple[str, str]:
    summary = _about(module, node)
    if node.name in _ELSEWHERE:
        usage = f"{node.name}({'...' if node.args.kwonlyargs else ''})"
        return code(usage), f"{summary} See [the list]({_ELSEWHERE[node.name]})."
    return code(f"{node.name}({_parameters(module, node)})"), summary


def _parameters(module: str, node: ast.FunctionDef) -> str:
    """Without annotations, and with the values of the constants among the defaults."""
    arguments = copy.deepcopy(node.args)
    for each in ast.walk(arguments):
        if isinstance(each, ast.arg):
            each.annotation = None
    return re.sub(
        r"(?<==)[A-Z_]+\b",
        lambda constant: repr(getattr(importlib.import_module(module), constant[0])),
        re.sub(r"^self(, /)?(, )?", "", ast.unparse(arguments)),
    )


def _class(module: str, node: ast.ClassDef) -> Iterator[tuple[str, str]]:
    fields, methods, usage = [], {}, node.name
    for each in _body(module, node):
        if isinstance(each, ast.AnnAssign):
            fields.append(ast.unparse(each.target))
        elif isinstance(each, ast.Assign):
            fields += map(ast.unparse, each.targets)
        elif isinstance(each, ast.FunctionDef):
            if any(ast.unparse(one).endswith("property") for one in each.decorator_list):
                fields.append(each.name)
            elif each.name == "__init__":
                fields += _set_in(each, ast.get_docstring(node) or "")
                # Those that need arguments are made by the agent's own functions.
                if len(each.args.args) - len(each.args.defaults) == 1 and _has_options(each):
                    usage += f"({_parameters(module, each)})"
            elif each.name[0] != "_":
                methods[each.name] = each
    # Methods without a docstring share their class's description.
    plain = [name for name, method in methods.items() if not ast.get_docstring(method)]
    has = [name for name in dict.fromkeys(fields) if name[0] != "_" and name not in methods]
    has += [f"{name}()" for name in plain]
    yield code(usage), _about(module, node) + (f" Has {code(*has)}." if has else "")
    for name, method in methods.items():
        if name not in plain:
            yield code(f"{node.name}.{name}({_parameters(module, method)})"), _doc(method).summary


def _has_options(constructor: ast.FunctionDef) -> bool:
    return any([*constructor.args.defaults, *constructor.args.kw_defaults])


def _body(module: str, node: ast.ClassDef) -> Iterator[ast.stmt]:
    """With that of its private bases, which a reader cannot look up."""
    yield from node.body
    for base in node.bases:
        if isinstance(base, ast.Name) and base.id[0] == "_":
            home, found = definition(module, base.id)
            assert isinstance(found, ast.ClassDef)
            yield from _body(home, found)


def _set_in(constructor: ast.FunctionDef, docstring: str) -> list[str]:
    """The attributes that it sets, if they are arguments or the class's docstring names them."""
    known = [each.arg for each in ast.walk(constructor.args) if isinstance(each, ast.arg)]
    known += re.findall(r"`(\w+)`", docstring)
    kept = {ast.unparse(each) for each in ast.walk(constructor) if isinstance(each, ast.Attribute)}
    return [name for name in known if f"self.{name}" in kept]
