"""Writes docs/reference/ from the docstrings of the public classes and functions."""

import functools
import importlib
import inspect
import re
import textwrap
import typing
from pathlib import Path

from opreg.core import annotations
from opreg.core.errors import OWN_PACKAGES

FOLDER = Path(__file__).parent / "reference"
NOTICE = "<!-- `make generated` writes this page from the docstrings. Edit those instead. -->"

# Each page's title, its modules under the names that examples use, and its page of the manual.
PAGES = {
    "opreg": ("Declaring ops, devices and errors", "mx mx.parsers mx.testing", "custom-operators"),
    "kernel": ("The functions of rules", "mx.kernel", "custom-operators"),
    "arrays": ("Arrays", "nd nd.sparse nd.random nd.files", "arrays"),
    "autograd": ("Autograd", "mx.autograd", "arrays"),
    "optim": ("Optimizers", "nd.optim mx.torch_optim", "optimizers"),
    "torch_nn": ("Embedding layers for PyTorch", "mx.torch_nn", "tables"),
    "kvstore": ("Many machines", "mx.kv mx.kv.ddp", "distributed"),
    "symbols": ("Graphs", "sym mx.name mx.viz", "graphs"),
    "caffe2": ("Caffe2's optimizers", "sym.optim", "caffe2"),
    "optimizer": ("MXNet's optimizers", "mx.optimizer mx.lr_scheduler", "mxnet-optimizers"),
    "module": ("MXNet's Module and checkpoints", "mx.mod mx.model mx.callback", "migrating"),
    "io": ("MXNet's data iterators", "mx.io", "migrating"),
    "initializer": ("MXNet's initializers", "mx.init", "migrating"),
    "metric": ("MXNet's metrics", "mx.metric", "migrating"),
    "operator": ("MXNet's custom operators", "mx.operator", "migrating"),
    "test_utils": ("MXNet's test helpers", "mx.test_utils", "migrating"),
}

INDEX = """\
# Class reference

These pages describe every public class and function, as `help()` does. The ops have
[a page of their own](../operators.md). The tests run every example, after these imports:

```python
import numpy as np
import opreg as mx
import torch
from opreg import nd, sym
```

An optimizer that both `nd.optim` and `mx.torch_optim` offer stands once, with the arguments of the
first. [The drop-in](../pytorch.md) says how the second differs.

| Page | Modules |
|---|---|"""

_HEADING = re.compile(r"(?m)^(Args|Attributes|Returns|Raises|Example):\n")
_COLUMNS = {"Args": "Argument", "Attributes": "Attribute"}
_PROPERTIES = (property, functools.cached_property)


def module_named(place):
    return importlib.import_module(re.sub(r"^mx\b", "opreg", place))


def is_ours(value):
    return value.__module__.partition(".")[0] in OWN_PACKAGES


def exported(places):
    """Each class and function of ours in some modules, with its full name."""
    for place in places.split():
        module = module_named(place)
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if (inspect.isclass(value) or inspect.isfunction(value)) and is_ours(value):
                yield f"{place}.{name}", value


@functools.cache
def public():
    """Every public class and function, with its names. The first says on which page it stands."""
    found = {}
    for page, (_, places, _) in PAGES.items():
        for name, value in exported(places):
            found.setdefault(value, []).append((page, name))
    for value, names in found.items():  # A class's own name comes before its other ones.
        names.sort(key=lambda each, own=value.__name__: not each[1].endswith(f".{own}"))
    return found


def sections(value):
    """A docstring's parts, by heading. The text before the first heading is under ""."""
    prose, *rest = _HEADING.split(inspect.cleandoc(value.__doc__ or ""))
    parts = zip(["", *rest[::2]], [prose, *rest[1::2]], strict=True)
    return {heading: textwrap.dedent(text).strip() for heading, text in parts}


def entries(text):
    """The entries of an Args section, as (names, description)."""
    pairs = (entry.partition(":") for entry in re.split(r"\n(?=\S)", text) if entry)
    return [(names.split(", "), " ".join(words.split())) for names, _, words in pairs]


def parameters(value):
    """Those of a function or a constructor, without their annotations."""
    try:
        found = inspect.signature(value).parameters.values()
    except ValueError:  # A class with a built-in constructor.
        return []
    return [each.replace(annotation=each.empty) for each in found]


def members(cls):
    """The public methods and properties of a class, but for those that a public base shows."""
    if not inspect.isclass(cls):
        return {}
    shown = {owner for base in cls.__mro__[1:] if base in public() for owner in base.__mro__}
    owners = [owner for owner in cls.__mro__ if is_ours(owner) and owner not in shown]
    inherited = {name for owner in cls.__mro__ if owner not in owners for name in vars(owner)}
    found = {}
    for owner in owners:
        for name, member in vars(owner).items():
            member = getattr(member, "__func__", member)
            is_method = inspect.isfunction(member) or isinstance(member, _PROPERTIES)
            if is_method and not name.startswith("_") and (member.__doc__ or name not in inherited):
                found.setdefault(name, member)
    return found


def is_bound(cls, name):
    """Whether a method's first parameter is the instance or the class."""
    return not isinstance(inspect.getattr_static(cls, name), staticmethod)


class _Default(str):
    """A default as a signature shows it. Most objects would show an address."""

    __repr__ = str.__str__

    def __new__(cls, value):
        plain = isinstance(value, bool | int | float | str | tuple | None)
        return super().__new__(cls, repr(value) if plain else getattr(value, "__name__", "..."))


def _call(name, value, skipped=0):
    shown = [
        each if each.default is each.empty else each.replace(default=_Default(each.default))
        for each in parameters(value)[skipped:]
    ]
    return f"{name}{inspect.Signature(shown)}"


def _link(value):
    page, name = public()[value][0]
    return f"[`{name}`]({page}.md#{_anchor(name)})"


def _anchor(name):
    return name.replace(".", "").lower()


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def _docstring(value):
    """As blocks of Markdown."""
    for heading, text in sections(value).items():
        text = re.sub(r"\bdocs/([\w-]+\.md(#[\w-]+)?)", r"[docs/\1](../\1)", text)
        if heading == "Example":
            yield f"```pycon\n{text}\n```"
        elif heading in _COLUMNS:
            rows = (
                f"| {_code(names)} | {words.replace('|', '&#124;')} |"
                for names, words in entries(text)
            )
            yield "\n".join([f"| {_COLUMNS[heading]} | Meaning |", "|---|---|", *rows])
        elif text:
            yield f"{heading}: {text}" if heading else text


def _families(named):
    """Groups the functions that one factory has made, as they differ only in their summaries."""
    groups = {}
    for name, value in named.items():
        made = inspect.isfunction(value) and "<locals>" in value.__code__.co_qualname
        groups.setdefault(inspect.unwrap(value).__code__ if made else value, []).append(name)
    return groups.values()


def _summary(value):
    return " ".join(sections(value)[""].partition("\n\n")[0].split())


def _entry(name, value, others):
    yield f"### {name}"
    # A class that only opreg makes documents no arguments, and its signature would mislead.
    if inspect.isfunction(value) or "Args" in sections(value) or not parameters(value):
        call = textwrap.fill(_call(name, value), 100, subsequent_indent="    ")
        yield f"```python\n{call}\n```"
    bases = [base for base in getattr(value, "__mro__", ())[1:] if base in public()]
    notes = [f"It extends {_link(base)}." for base in bases[:1]]
    notes += [f"It is also offered as {_code(others)}."] if others else []
    prose, *rest = list(_docstring(value)) or [""]
    yield from filter(None, [prose, " ".join(notes), *rest])
    yield from _methods(value)


def _methods(cls):
    own = members(cls)
    for names in _families(own):
        member = own[names[0]]
        if len(names) > 2:
            yield f"**{_code(sorted(names))}**"
            yield f"These are alike. For instance, `{names[0]}`: {_summary(member)}"
            continue
        if not isinstance(member, _PROPERTIES):
            names = [_call(name, member, skipped=is_bound(cls, name)) for name in names]
        yield f"**{_code(f'{cls.__name__}.{name}' for name in names)}**"
        yield from [f"This is {_link(member)}."] if member in public() else _docstring(member)


def _annotations():
    """The annotations for ops' signatures, which cannot have docstrings."""
    rows = (
        f"| `mx.{name}` | {value.__metadata__[0]} | {value.__metadata__[1]} |"
        for name, value in vars(annotations).items()
        if typing.get_origin(value) is typing.Annotated and len(value.__metadata__) == 2
    )
    yield "### Annotations of parameters"
    yield "\n".join(["| Annotation | Accepts | Meaning |", "|---|---|---|", *rows])
    yield (
        "`mx.Static[int]` gives a rule a plain number, to loop or branch on, and each value "
        "compiles anew. `mx.Array` annotates an input of an `array_op`: a NumPy or CuPy array."
    )


def _page(page):
    title, places, guide = PAGES[page]
    # The optimizers of both fronts are classes of their own, but with one declaration.
    twins = {}
    for value, names in public().items():
        if names[0][0] == page:
            key = (value.__name__, _summary(value)) if inspect.isclass(value) else value
            twins.setdefault(key, (value, []))[1].extend(name for _, name in names)
    yield from (NOTICE, f"# {title}")
    yield (
        f"[The manual](../{guide}.md) shows how these are used together. "
        "The examples assume [a few imports](README.md)."
    )
    for place in places.split():
        here = {n[0]: v for v, n in twins.values() if n[0].rpartition(".")[0] == place}
        others = {names[0]: names[1:] for _, names in twins.values()}
        families = list(_families(here))
        links = (
            f"[{name.rpartition('.')[2]}](#{_anchor(family[0])})"
            for name in here
            for family in families
            if name in family
        )
        yield from (f"## {place}", ", ".join(links))
        for first, *rest in families:
            yield from _entry(first, here[first], others[first])
            if rest:
                rows = (f"| {_code([n, *others[n]])} | {_summary(here[n])} |" for n in rest)
                yield "\n".join(["| Used in the same way | Gives |", "|---|---|", *rows])
        if place == "mx":
            yield from _annotations()


def pages():
    """The text of each file."""
    rows = (
        f"| [{title}]({page}.md) | {_code(places.split())} |"
        for page, (title, places, _) in PAGES.items()
    )
    blocks = {page: _page(page) for page in PAGES} | {"README": [NOTICE, "\n".join([INDEX, *rows])]}
    return {f"{name}.md": "\n\n".join(each) + "\n" for name, each in blocks.items()}


if __name__ == "__main__":
    texts = pages()
    FOLDER.mkdir(exist_ok=True)
    for path in FOLDER.glob("*.md"):
        path.unlink()
    for name, text in texts.items():
        (FOLDER / name).write_text(text, "utf-8")
