"""Generate reference.md and api.md. Run it after changing a component or a public name."""

import ast
import re
import textwrap
from collections import defaultdict
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import harness
import harness.testing
from harness.cli.list_components import describe_component
from harness.registry import hookspecs
from harness.registry.discovery import Registry

REFERENCE_PAGE = Path(__file__).with_name("reference.md")
API_PAGE = REFERENCE_PAGE.with_name("api.md")
LINE_WIDTH = 100
REFERENCE_HEADER = """# Component reference

`make_reference.py` generates this page from the code. `harness list KIND NAME` prints the same for
any installed component. The [API reference](api.md) covers the Python names."""
API_HEADER = """# API reference

`make_reference.py` generates this page from the docstrings. Import every name from `harness`, and
the conformance tests from `harness.testing`. In shapes, N is the number of rows in a batch, and C,
H and W are an image's channels, height and width."""
# By the subpackage that defines a name. The names of other subpackages are utilities.
SECTION_TITLES = {
    "execution": "Running a grid",
    "library": "Running one attack",
    "attacks": "Attacks",
    "threat_models": "Threat models",
    "defenses": "Defenses",
    "training": "Training",
    "models": "Models",
    "data": "Datasets",
    "tasks": "Tasks and metrics",
    "registry": "Plugins",
    "testing": "Conformance tests",
    "errors": "Errors",
    "utils": "Utilities",
}


class Definition(NamedTuple):
    name: str
    node: ast.stmt
    docstring: str
    module_name: str


def generate_reference_page():
    registry, blocks = Registry(), [REFERENCE_HEADER, "## Hooks"]
    hooks = [f"harness_{kind}s" for kind in hookspecs.KINDS] + [*hookspecs.LIFECYCLE_HOOKS]
    blocks.append("\n".join(f"- `{hook}`: {getattr(hookspecs, hook).__doc__}" for hook in hooks))
    for kind in hookspecs.KINDS:
        blocks.append(f"## {kind.replace('_', ' ').capitalize()}s")
        for name, [registration, *_] in sorted(registry.registrations[kind].items()):
            if registration.package in registry.built_in_packages:
                text = describe_component(registry, kind, name).removeprefix(f"{name}: ")
                blocks += [f"### {name}", format_code(text.strip())]
    return "\n\n".join(blocks) + "\n"


def generate_api_page():
    exports = [find_definition(name, "harness") for name in harness.__all__]
    check_names = [name for name in dir(harness.testing) if name.startswith("check_")]
    exports += [find_definition(name, "harness.testing") for name in check_names]
    sections = {title: [] for title in SECTION_TITLES.values()}
    for export in sorted(exports, key=lambda export: export.name.lower()):
        subpackage = export.module_name.split(".")[1]
        sections[SECTION_TITLES.get(subpackage, "Utilities")].append(export)
    sections["Other types"] = find_annotation_types(exports)
    introductions = {
        "Conformance tests": format_docstring(harness.testing.__doc__),
        "Other types": "These appear in the signatures above, and are not exported.",
    }
    contents, blocks = ["| Section | Names |", "|---|---|"], []
    for title, definitions in sections.items():
        names = ", ".join(f"`{definition.name}`" for definition in definitions)
        contents.append(f"| [{title}](#{title.lower().replace(' ', '-')}) | {names} |")
        blocks += [f"## {title}", introductions.get(title)]
        for definition in definitions:
            blocks += [f"### {definition.name}", *format_definition(definition)]
    return "\n\n".join(filter(None, [API_HEADER, "\n".join(contents), *blocks])) + "\n"


def list_definitions(body, module_name):
    """Yield what `body` defines. An assignment's docstring is the string that follows it."""
    for node, next_node in zip(body, [*body[1:], None], strict=False):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield Definition(name, node, ast.get_docstring(node) or "", module_name)
            case (
                ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
                | ast.TypeAlias(name=ast.Name(id=name))
            ):
                docstring = ast.get_docstring(ast.Module([next_node], [])) or ""
                yield Definition(name, node, docstring, module_name)


@cache
def index_definitions():
    """The top-level definitions in all modules of `harness`, by name."""
    root, index = Path(harness.__file__).parent, defaultdict(list)
    for path in sorted(root.rglob("*.py")):
        module_name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        body = ast.parse(path.read_text("utf-8")).body
        for definition in list_definitions(body, module_name.removesuffix(".__init__")):
            index[definition.name].append(definition)
    return index


def find_definition(name, module_name):
    """The definition of `name` as that module imports it, or None if it is not in `harness`."""
    value = getattr(import_module(module_name), name, None)
    for candidate in index_definitions()[name]:
        if getattr(import_module(candidate.module_name), name) is value:
            return candidate
    return None


def list_members(definition):
    """A class's public fields, properties and methods, with `__init__` and `__call__`."""
    return [
        member
        for member in list_definitions(definition.node.body, definition.module_name)
        if member.name in ("__init__", "__call__")
        or not (member.name.startswith("_") or isinstance(member.node, ast.Assign))
    ]


def find_annotation_types(exports):
    """The definitions that the signatures of `exports` name, other than `exports` themselves."""
    types = {}
    for export in exports:
        members = list_members(export) if isinstance(export.node, ast.ClassDef) else [export]
        for member in members:
            for name in re.findall(r"\b[A-Z]\w+", format_signature(member)):
                types[name] = types.get(name) or find_definition(name, export.module_name)
    return [types[name] for name in sorted(types) if types[name] and types[name] not in exports]


def format_definition(definition):
    """Yield the Markdown blocks of one name."""
    yield format_code(format_signature(definition))
    yield format_docstring(definition.docstring)
    if not isinstance(definition.node, ast.ClassDef):
        return
    attribute_rows, method_blocks = [], []
    for member in list_members(definition):
        if is_property := "property" in "".join(list_decorators(member.node)):
            signature = f"{member.name}: {unparse_annotation(member.node.returns)}"
        else:
            signature = format_signature(member)
        if is_property or isinstance(member.node, ast.AnnAssign):
            cells = f"`{signature}`" + " (property)" * is_property, member.docstring
            cells = (" ".join(cell.split()).replace("|", r"\|") for cell in cells)
            attribute_rows.append(f"| {' | '.join(cells)} |")
        else:
            method_blocks += [f"#### `{definition.name}.{member.name}`", format_code(signature)]
            method_blocks.append(format_docstring(member.docstring))
    if attribute_rows:
        yield "\n".join(["| Attribute | Description |", "|---|---|", *attribute_rows])
    yield from method_blocks


def list_decorators(node):
    return [ast.unparse(decorator) for decorator in getattr(node, "decorator_list", ())]


def unparse_annotation(node):
    """The source of an annotation, without the quotes of a forward reference."""
    return re.sub(r"'([A-Z][a-z][^']*)'", r"\1", ast.unparse(node))


def format_signature(definition):
    name, node = definition.name, definition.node
    if isinstance(node, ast.ClassDef):
        bases = ", ".join(map(ast.unparse, node.bases))
        decorator = "@dataclass\n" * ("dataclass" in "".join(list_decorators(node)))
        return f"{decorator}class {name}" + (f"({bases})" if bases else "")
    if isinstance(node, ast.Assign):
        return ast.unparse(node)
    if not isinstance(node, ast.FunctionDef):
        return unparse_annotation(node)
    parameters, result = list(format_parameters(node.args)), unparse_annotation(node.returns)
    line = f"{name}({', '.join(parameters)}) -> {result}"
    if len(line) > LINE_WIDTH:
        line = "\n".join([f"{name}(", *(f"    {text}," for text in parameters), f") -> {result}"])
    decorators = {"classmethod", "staticmethod", "contextmanager"} & set(list_decorators(node))
    return "".join(f"@{decorator}\n" for decorator in sorted(decorators)) + line


def format_parameters(arguments):
    def format_parameter(parameter, default=None):
        return unparse_annotation(parameter) + (f" = {ast.unparse(default)}" if default else "")

    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    for parameter, default in zip(positional, defaults, strict=True):
        if parameter.arg not in ("self", "cls"):
            yield format_parameter(parameter, default)
    if arguments.vararg or arguments.kwonlyargs:
        yield "*" + (format_parameter(arguments.vararg) if arguments.vararg else "")
    yield from map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        yield "**" + format_parameter(arguments.kwarg)


def format_docstring(docstring):
    """Convert `name: description` lines, also under a heading such as `Args:`, to a list."""
    blocks = []
    for paragraph in docstring.strip().split("\n\n"):
        if heading := re.match(r"[A-Z]\w+:\n(?= )", paragraph):
            blocks.append(heading[0].strip())
            paragraph = textwrap.dedent(paragraph[heading.end() :])
        if re.match(item := r"(\*{0,2}\w+(?:, \w+)*): ", paragraph) and not paragraph[0].isupper():
            paragraph = re.sub(r"(?m)^ +", "  ", re.sub(f"(?m)^{item}", r"- `\1`: ", paragraph))
        blocks.append(paragraph)
    return "\n\n".join(blocks)


def format_code(text):
    return f"```text\n{text}\n```"


GENERATORS = {REFERENCE_PAGE: generate_reference_page, API_PAGE: generate_api_page}

if __name__ == "__main__":
    for page, generate_page in GENERATORS.items():
        page.write_text(generate_page(), encoding="utf-8")
