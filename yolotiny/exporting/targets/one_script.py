"""Join Python modules into one script, with just the definitions that its main module leads to.

An export's `run.py` must work without yolotiny, and this lets it share yolotiny's code all the same. Whatever it
imports from there must run on Python 3.6, apart from the annotations, which are left out.
"""

import ast
import graphlib
import itertools
import sys
from collections.abc import Callable, Iterator
from functools import cache

_OTHERS = ("cv2", "numpy")


def _annotation_spans(tree: ast.Module, lines: list[str]) -> Iterator[tuple[int, int]]:
    starts = list(itertools.accumulate(map(len, lines), initial=0))
    text = "".join(lines)
    for node in ast.walk(tree):
        # Without a value, it is a field of a class.
        if isinstance(node, ast.AnnAssign) and node.value is None:
            continue
        for mark, annotation in ((":", getattr(node, "annotation", None)), (" ->", getattr(node, "returns", None))):
            if annotation:
                start = text.rindex(mark, 0, starts[annotation.lineno - 1] + annotation.col_offset)
                yield start, starts[annotation.end_lineno - 1] + annotation.end_col_offset


def without_annotations(source: str) -> str:
    """Return ASCII source without its annotations, whose names a script would lack. Comments stay."""
    for start, stop in sorted(_annotation_spans(ast.parse(source), source.splitlines(keepends=True)), reverse=True):
        rest = source[stop:]
        is_default = rest.startswith(" = ") and source.count("(", 0, start) > source.count(")", 0, start)
        source = source[:start] + (f"={rest[3:]}" if is_default else rest)
    return source


class _Module:
    """What each name at a module's top stands for."""

    def __init__(self, source: str) -> None:
        source = without_annotations(source)
        self._lines = source.splitlines()
        tree = ast.parse(source)
        self.title = ast.get_docstring(tree) or ""
        self.defined: dict[str, ast.stmt] = {}
        # The module that a name comes from, and the line that imports it.
        self.imported: dict[str, tuple[str, str]] = {}
        for node in tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    source_name = getattr(node, "module", alias.name)
                    start = f"from {source_name} import" if isinstance(node, ast.ImportFrom) else "import"
                    self.imported[alias.asname or alias.name] = source_name, f"{start} {ast.unparse(alias)}"
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                self.defined[node.name] = node
            elif isinstance(node, ast.Assign):
                self.defined[ast.unparse(node.targets[0])] = node
            elif isinstance(node, ast.If):
                self.defined["__main__"] = node

    def text_of(self, node: ast.stmt) -> str:
        """Return a statement with the comment above it."""
        first = min(one.lineno for one in (node, *getattr(node, "decorator_list", ()))) - 1
        while self._lines[first - 1].startswith("#"):
            first -= 1
        return "\n".join(self._lines[first : node.end_lineno])

    def section(self, names: set[str]) -> str:
        text = ""
        was_block = False
        for node in (node for name, node in self.defined.items() if name in names):
            is_block = not isinstance(node, ast.Assign)
            text += ("\n\n\n" if is_block or was_block else "\n") + self.text_of(node)
            was_block = is_block
        return text.strip()


_parsed = cache(_Module)


def one_script(parts: dict[str, str], main: str, source_of: Callable[[str], str]) -> str:
    """Return the script. `parts` holds its own modules, in the order in which to write them.

    What they import from yolotiny is read with `source_of`, and goes before the `main` one. A name that a part
    defines takes the place of yolotiny's.
    """
    modules = {name: _parsed(source) for name, source in parts.items()}
    in_parts = {name: part for part, module in modules.items() for name in module.defined}
    homes: dict[str, str] = {}
    imports: set[str] = set()

    def take(home: str, name: str) -> None:
        if home not in modules:
            modules[home] = _parsed(source_of(home))
        module = modules[home]
        if name in in_parts and in_parts[name] != home and (name in module.defined or name in module.imported):
            take(in_parts[name], name)
        elif name in module.imported:
            source, line = module.imported[name]
            if source in parts or source.startswith("yolotiny."):
                take(source, name)
            else:
                assert source.partition(".")[0] in (*sys.stdlib_module_names, *_OTHERS), line
                imports.add(line)
        elif name in module.defined and homes.get(name) != home:
            assert name not in homes, f"{home} and {homes.get(name)} both define {name}"
            homes[name] = home
            for node in ast.walk(module.defined[name]):
                if isinstance(node, ast.Name):
                    take(home, node.id)

    take(main, "__main__")
    # A module comes after those that it imports from, since their constants may be needed as it loads.
    order = graphlib.TopologicalSorter(
        {name: [source for source, _ in modules[name].imported.values()] for name in modules if name not in parts}
    ).static_order()
    sections = []
    for home in (*(part for part in parts if part != main), *(one for one in order if one in modules), main):
        if text := modules[home].section({name for name, at in homes.items() if at == home}):
            title = "The program." if home == main else modules[home].title.splitlines()[0]
            sections.append(f"# -- {title}\n\n{text}")
    import_lines = sorted(imports, key=lambda line: (line.split()[1] in _OTHERS, line.startswith("from"), line))
    return "\n\n\n".join([f'"""{modules[main].title}\n"""\n\n' + "\n".join(import_lines), *sections]) + "\n"
