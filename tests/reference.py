"""The pages of docs/reference, made from the code. `make reference` writes them, and a test compares."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

import docstring_parser
from stored import MEMBERS, PRIVATE_PARAMETERS, kit_names

import corral
from corral import kit
from corral.cli import app
from corral.core import recipes, references, registry, yaml

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- `make reference` writes this page from the code. Edit the docstrings instead. -->"
LANGUAGE = [name for name in registry.ALGORITHMS if registry.EXTRA_OF.get(name) == "llm"]
FAMILIES = {
    tuple(registry.ALGORITHMS): "all",
    tuple(name for name in registry.ALGORITHMS if name not in LANGUAGE): "control",
    tuple(LANGUAGE): "language",
}


def page(title, introduction, *parts):
    return "\n\n".join([NOTICE, f"# {title}", introduction, *parts]) + "\n"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def one_line(text):
    """Markdown would take the < of a tag, or a pair of *, for its own."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"([<*$])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def default_of(field):
    if field.is_required():
        return "required"
    return f"`{yaml.dump(field.get_default(call_default_factory=True), inline=True).strip()}`"


def defaults_by_algorithm(fields):
    """The commonest, and then the exceptions."""
    owners = defaultdict(list)
    for name, field in fields.items():
        owners[default_of(field)].append(name)
    usual, *others = sorted(owners, key=lambda default: -len(owners[default]))
    return "; ".join([usual, *(f"{default} in {', '.join(owners[default])}" for default in others)])


def keys():
    """A row for each meaning that a key has, under the key's group."""
    fields = defaultdict(dict)
    for name in registry.ALGORITHMS:
        for key, field in registry.config_class(name).offered_fields():
            fields[key, field.description][name] = field
    groups = defaultdict(list)
    for (key, meaning), own in sorted(fields.items(), key=lambda item: item[0][0]):
        owners = FAMILIES.get(tuple(own), ", ".join(own))
        group = key.partition(".")[0] if "." in key else "At the top"
        groups[group].append([f"`{key}`", owners, defaults_by_algorithm(own), one_line(meaning)])
    algorithms = [
        [f"`{name}`", "language" if name in LANGUAGE else "control", registry.config_class(name).__doc__]
        for name in registry.ALGORITHMS
    ]
    return page(
        "Config keys",
        "Set a key in a recipe, on the command line or in Python, as [Configs](../configs.md) explains. "
        "`corral config NAME` prints one algorithm's keys alone.",
        table(["Algorithm", "Family", "What it is"], algorithms),
        *(
            f"## {group}\n\n{table(['Key', 'Of', 'Default', 'Meaning'], rows)}"
            for group, rows in sorted(groups.items())
        ),
    )


def command(verb):
    function = app[verb].default_command
    doc = docstring_parser.parse(inspect.getdoc(function))
    meanings = {own.arg_name: own.description for own in doc.params}
    words, rows = [], []
    for own in inspect.signature(function).parameters.values():
        is_flag = own.kind is own.KEYWORD_ONLY
        name = f"--{own.name.replace('_', '-')}" if is_flag else own.name.upper()
        if own.kind is own.VAR_POSITIONAL:
            words.append(f"{name}...")
        elif own.default is own.empty:
            words.append(f"{name} {own.name.upper()}" if is_flag else name)
        has_default = own.default not in (own.empty, None, ()) and own.default is not False
        default = f"`{own.default}`" if has_default else ""
        rows.append([f"`{name}`", default, one_line(meanings[own.name])])
    parts = [f"## {verb}", f"```text\n{' '.join(['corral', verb, *words])}\n```", doc.short_description]
    return [*parts, table(["Argument", "Default", "Meaning"], rows)] if rows else parts


def commands():
    verbs = sorted((verb for verb in app if not verb.startswith("-")), key=lambda verb: app[verb].sort_key)
    built_in = [[f"`{name}`", recipes.summary(file)] for name, file in recipes.built_in_recipes().items()]
    return page(
        "Commands and recipes",
        f"`corral COMMAND --help` prints the same. {app.help_epilogue}",
        *(part for verb in verbs for part in command(verb)),
        "## Built-in recipes",
        table(["Recipe", "What it does"], built_in),
    )


def signature(name, function):
    """Without types, which an editor shows, and without the parameters that only Corral passes."""
    private = {own.partition("(")[2][:-1] for own in PRIVATE_PARAMETERS if name in own}
    found = inspect.signature(function)
    shown = [
        own.replace(annotation=own.empty)
        for own in found.parameters.values()
        if own.name not in {"self", *private}
    ]
    return f"`{name}{inspect.Signature(shown)}`"


def described(name, member):
    return f"{signature(name, member)}\n\n{inspect.getdoc(member)}"


def class_entry(owner, is_built_by_users):
    names = next((own for key, own in MEMBERS.items() if references.resolve(key, "") is owner), "").split()
    summary = inspect.getdoc(owner).partition("\n\n")[0]
    call = [signature(owner.__name__, owner)] if is_built_by_users else []
    parts = [f"### {owner.__name__}", *call, summary]
    rows = [
        [signature(name, getattr(owner, name)), one_line(inspect.getdoc(getattr(owner, name)))]
        for name in names
        if name != "__init__"
    ]
    return [*parts, table(["Method", "What it does"], rows)] if rows else parts


def entries(module, names, built_by_users):
    for name in names:
        member = getattr(module, name)
        if inspect.isfunction(member):
            yield from (f"### {name}", described(name, member))
        elif inspect.isclass(member):
            yield from class_entry(member, name in built_by_users)


def calls():
    of_algorithms = [[name, f"{name}Config"] for name in registry.ALGORITHMS.values()]
    others = sorted(set(corral.__all__).difference(*of_algorithms), key=str.swapcase)  # Functions first.
    returned = [references.resolve(key, "") for key in MEMBERS if not re.match(r"corral(\.kit)?:", key)]
    parts = [name for name in kit_names() if not name.endswith(("Config", "Policy"))]
    return page(
        "Python calls",
        "These names are public, and later releases keep them. The guides show them at work, "
        "starting with [Training](../training.md#from-python).",
        "## Algorithms and configs",
        "Each is imported from `corral`. A config takes its [keys](keys.md) as keywords, "
        "and has the methods of [RunConfig](#runconfig).",
        table(
            ["Name", "Class", "Config"],
            [[f"`{key}`", f"`{name}`", f"`{name}Config`"] for key, name in registry.ALGORITHMS.items()],
        ),
        "## From corral",
        *entries(corral, others, built_by_users=["Run"]),
        "## From corral.kit",
        "[Your own algorithm](../extending.md) shows how these parts fit together. "
        "`Scheduled` is the type of a config key that takes a number or a schedule.",
        *entries(kit, kit_names(), built_by_users=parts),
        "## Objects that calls return",
        "Their classes are not for importing.",
        *(part for owner in returned for part in class_entry(owner, is_built_by_users=False)),
    )


def pages():
    return {FOLDER / "keys.md": keys(), FOLDER / "commands.md": commands(), FOLDER / "calls.md": calls()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text)
