"""Generate docs/api.md from the docstrings of `stagewise.__all__`: python docs/make_api.py

A member whose docstring contains ``:meta private:`` is omitted, and so are its overrides. The page names
only what a user can import: an internal type is shown as "object", a default that is not a literal as
``...``, and any other reference to an internal name is an error.
"""

import ast
import builtins
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

import stagewise

OUTPUT_PATH = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Generated from the docstrings by `python docs/make_api.py`. Import each of these from `stagewise`:"""
SHARED_MEMBERS_INTRODUCTION = """## Methods and attributes of the estimators

Each also has scikit-learn's `score`, `get_params` and `set_params`. `len(model)` is the number of rounds.
Coefficients and intercepts exist only if the weak learner is `Linear()`."""
ESTIMATOR_GROUPS = {"Every estimator": object, "Classifiers": ClassifierMixin, "Regressors": RegressorMixin}
PRIVATE_MARKER = ":meta private:"
# The capitalized names from other projects that a code span or a type description may contain.
EXTERNAL_NAMES = {
    *("Arrow", "Axes", "ConvergenceWarning", "Dask", "DataFrame", "DecisionTreeClassifier"),
    *("DecisionTreeRegressor", "ModelProto", "NaN", "NumPy", "Path", "PathLike", "Pipeline", "RandomState"),
}
# An identifier that is neither an attribute nor a keyword argument.
IDENTIFIER = re.compile(r"(?<![\w.])[A-Za-z_]\w*\b(?!=)")


@cache
def find_defined_names() -> frozenset[str]:
    """Return the names of the module-level classes and functions in the package's source."""
    source = "\n".join(path.read_text("utf-8") for path in Path(stagewise.__file__).parent.rglob("*.py"))
    return frozenset(re.findall(r"^(?:class|def|type) (\w+)", source, re.MULTILINE))


def hide_internal_types(type_description: str) -> str:
    """Replace each class of the package that is not in `stagewise.__all__` with "object"."""
    internal = find_defined_names() - {*stagewise.__all__, *EXTERNAL_NAMES}
    pattern = r'"[^"]*"|\b[A-Z]\w+'  # a string literal is one match, so it is never replaced
    return re.sub(pattern, lambda match: "object" if match[0] in internal else match[0], type_description)


def validate_names(page: str) -> None:
    """Raise ValueError if a heading, signature, code span or type in ``page`` cannot be imported."""
    text = re.sub(r"```pycon.*?```", "", page, flags=re.DOTALL).replace("```text", "`")
    code = " ".join(re.findall(r"`+([^`]+)`+", text))
    types = " ".join(re.findall(r"^ *- `.*?` \((.*)\):?$", text, re.MULTILINE))
    headings = " ".join(re.findall(r"^### (\w+)$", text, re.MULTILINE))
    # Members and parameters are defined by the list items and signatures that introduce them.
    definitions = re.findall(r"^ *- ((?:`[^`]+`(?:, )?)+)|^`\n([^`]+)", text, re.MULTILINE)
    allowed = {*stagewise.__all__, *ESTIMATOR_GROUPS, *EXTERNAL_NAMES, *dir(builtins)}
    allowed |= set(re.findall(r"\b[a-z]\w*", " ".join(map("".join, definitions))))

    def find_names(source: str) -> set[str]:
        return set(IDENTIFIER.findall(re.sub(r""""[^"]*"|'[^']*'""", "", source))) - allowed

    class_names = {name for name in find_names(f"{code} {types} {headings}") if re.match("[A-Z][a-z]", name)}
    if invalid := class_names | (find_names(code) & find_defined_names()):
        raise ValueError(
            f"The API reference names {', '.join(sorted(invalid))}, which cannot be imported from stagewise. "
            "Reword the docstring, export the name, or add another project's name to EXTERNAL_NAMES."
        )


def iterate_paragraphs(target: Any) -> Iterator[tuple[str, str]]:
    """Yield (section title, text) for each paragraph of a docstring. Only a section's first has a title."""
    text = inspect.cleandoc(target.__doc__ or "") if inspect.isclass(target) else inspect.getdoc(target) or ""
    for paragraph in filter(None, re.split(r"\n\n(?=\S)", text)):  # an indented one continues the previous
        section = re.fullmatch(r"(.+)\n-{3,}\n((?s:.+))", paragraph)
        yield (section[1], section[2]) if section else ("", paragraph)


def format_section(title: str, section: str) -> Iterator[str]:
    """Yield a Markdown list item for each ``names : type`` line and the indented lines under it."""
    for entry in re.split(r"\n(?=\S)", section):
        if PRIVATE_MARKER in entry:
            continue
        first_line, *lines = entry.splitlines()
        names, _, type_description = first_line.partition(" : ")
        if title in ("Returns", "Yields") and not type_description:  # an unnamed value has only a type
            item = f"- {hide_internal_types(first_line)}"
        else:
            item = "- " + ", ".join(f"`{name}`" for name in names.split(", "))
            item += f" ({hide_internal_types(type_description)})" if type_description else ""
        description = textwrap.indent(textwrap.dedent("\n".join(lines)), "  ")
        yield f"{item}:\n{description}" if lines else item


def format_docstring(target: Any) -> list[str]:
    """Return a docstring as Markdown paragraphs, without its attributes, which `format_members` lists."""
    paragraphs = []
    for title, text in iterate_paragraphs(target):
        if text.startswith(">>>"):
            paragraphs.append(f"```pycon\n{text}\n```")
        elif title in ("", "Notes", "References"):
            paragraphs.append(text)
        elif title != "Attributes":
            paragraphs += [f"**{title}**", "\n".join(format_section(title, text))]
    return paragraphs


class _ElidedDefault:
    """Prints as ``...`` in a signature."""

    def __repr__(self) -> str:
        return "..."


def elide_default(default: Any) -> Any:
    """Return ``default`` if it is absent or a literal. Another value's repr could name an internal class."""
    try:
        if default is not inspect.Parameter.empty:
            ast.literal_eval(repr(default))
    except SyntaxError, ValueError:
        return _ElidedDefault()
    return default


def format_signature(name: str, function: Any) -> str:
    """Return a signature without annotations, whose spelling depends on the Python and NumPy installed."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=elide_default(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def is_package_class(value: Any) -> bool:
    return inspect.isclass(value) and value.__module__.startswith("stagewise.")


def get_function(member: Any) -> Any:
    """Return a property's getter, or any other member unchanged."""
    return member.func if isinstance(member, cached_property) else getattr(member, "fget", member)


def find_public_members(cls: type) -> dict[str, Any]:
    """Return the public methods and properties of ``cls``, except those inherited from other projects."""
    members = [
        (name, member)
        for base in filter(is_package_class, reversed(cls.__mro__))
        for name, member in vars(base).items()
        if not name.startswith("_") and inspect.isfunction(get_function(member))
    ]
    private = {name for name, member in members if PRIVATE_MARKER in (get_function(member).__doc__ or "")}
    return {name: member for name, member in members if name not in private}


def format_members(cls: type) -> list[str]:
    """Return a Markdown list item for each documented attribute, each property and each method of ``cls``."""
    items = [
        item
        for base in filter(is_package_class, reversed(cls.__mro__))
        for title, text in iterate_paragraphs(base)
        if title == "Attributes"
        for item in format_section(title, text)
    ]
    documented = " ".join(item.splitlines()[0] for item in items)
    items += [f"- `{name}`" for name in getattr(cls, "_fields", ()) if f"`{name}`" not in documented]
    for name, member in find_public_members(cls).items():
        label = format_signature(name, member) if inspect.isfunction(member) else name
        text = textwrap.indent("\n\n".join(format_docstring(get_function(member))), "  ").lstrip()
        items.append(f"- `{label}`: {text}".rstrip(": "))
    return items


def find_result_types(functions: list[Any]) -> list[type]:
    """Return the package's classes, other than estimators, that ``functions`` or their results return."""
    result_types: list[type] = []
    queue = list(functions)
    for function in queue:
        for name in re.findall(r"\w+", str(function.__annotations__.get("return"))):
            cls = inspect.unwrap(function).__globals__.get(name)
            if is_package_class(cls) and not issubclass(cls, BaseEstimator) and cls not in result_types:
                result_types.append(cls)
                queue += map(get_function, find_public_members(cls).values())
    return result_types


def format_entry(name: str, target: Any, member_items: list[str], show_signature: bool = True) -> list[str]:
    """Return the Markdown paragraphs for one public name."""
    paragraphs = [f"### {name}"]
    if not (callable(target) or inspect.ismodule(target)):
        return [*paragraphs, f"`{target!r}`"]
    is_exception = inspect.isclass(target) and issubclass(target, BaseException)
    if show_signature and callable(target) and not is_exception:
        signature = textwrap.fill(format_signature(name, target), 100, subsequent_indent="    ")
        paragraphs.append(f"```text\n{signature}\n```")
    paragraphs += format_docstring(target)
    return paragraphs + (["**Methods and attributes**", "\n".join(member_items)] if member_items else [])


def format_estimators(estimators: dict[str, type]) -> list[str]:
    """Return each estimator's entry, then the members that several have, each listed once."""
    owners_by_item, items_by_owners = defaultdict(list), defaultdict(list)
    for name, cls in estimators.items():
        for item in format_members(cls):
            owners_by_item[item].append(name)
    for item, owners in owners_by_item.items():
        items_by_owners[tuple(owners)].append(item)

    paragraphs = ["## Estimators"]
    for name, cls in estimators.items():
        paragraphs += format_entry(name, cls, items_by_owners.pop((name,), []))
    paragraphs.append(SHARED_MEMBERS_INTRODUCTION)
    for title, base in ESTIMATOR_GROUPS.items():
        group = tuple(name for name, cls in estimators.items() if issubclass(cls, base))
        paragraphs += [f"### {title}", "\n".join(items_by_owners.pop(group, []))]
    paragraphs.append("### Some estimators")
    for names in sorted(items_by_owners, key=lambda names: (-len(names), names)):
        excluded = [name for name in estimators if name not in names]
        title = f"All but {', '.join(excluded)}" if len(excluded) < len(names) else ", ".join(names)
        paragraphs += [f"#### {title}", "\n".join(items_by_owners[names])]
    return paragraphs


def render_page() -> str:
    """Return the text of docs/api.md."""
    public = {name: getattr(stagewise, name) for name in sorted(stagewise.__all__)}
    estimators = {name: cls for name, cls in public.items() if inspect.isclass(cls) and hasattr(cls, "fit")}
    result_types = find_result_types(list(filter(inspect.isfunction, public.values())))
    index = textwrap.fill(", ".join(f"[{name}](#{name.lower()})" for name in public) + ".", 110)

    paragraphs = [INTRODUCTION, index, *format_estimators(estimators), "## Functions and other classes"]
    for name, target in public.items():
        if name not in estimators and target not in result_types:
            # A weak learner is only passed to an estimator: its methods are for the boosting loop.
            has_members = inspect.isclass(target) and not issubclass(target, BaseEstimator)
            paragraphs += format_entry(name, target, format_members(target) if has_members else [])
    paragraphs.append("## Result types")
    for cls in result_types:
        paragraphs += format_entry(cls.__name__, cls, format_members(cls), show_signature=False)

    page = "\n\n".join(paragraphs) + "\n"
    validate_names(page)
    return page


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_page(), encoding="utf-8")
