"""Lists of class names, in the files where people keep them."""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolotiny.errors import YolotinyError, gist, log, some
from yolotiny.files.disk import PathLike, packaged
from yolotiny.files.text import SMALL_TEXT_BYTES, clean_name, read_text

COCO_FILE = "coco-labels.txt"
_MAX_JSON_BYTES = 1 << 30
_FILE_SUFFIXES = (".txt", ".names", ".labels", ".yaml", ".yml", ".json", ".csv", ".pbtxt", ".data")
# The keys under which Ultralytics, PaddleDetection, PaddleX and others list their classes.
_NAME_KEYS = ("names", "label_list", "labels", "classes", "class_names")
_NUMBERED_LINE = re.compile(r"""["']?(\d{1,5})["']?(?:\s*[:,;.=)]\s*|\s+)(\S.*)""")
_NAME_THEN_NUMBER = re.compile(r"(\S.*?)(?:\s*[:,;=]\s*|\t+)(\d{1,5})")
_YAML_KEY = re.compile(rf"^\s*({'|'.join(_NAME_KEYS)}|nc|train|val|path|Preprocess)\s*:(\s|\[|$)|^- \S", re.MULTILINE)
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*["{\]])')


def coco_classes(content: Any, path: PathLike = "") -> list[Any]:
    """Return a COCO file's categories in the order of their ids, without those that are only a parent."""
    categories = sorted(content["categories"], key=lambda category: float(category["id"]))
    used = {float(annotation["category_id"]) for annotation in content.get("annotations", ())}
    # Roboflow's files start with the project itself, whether or not the other categories name it as their parent.
    from_roboflow = Path(path).name.lower().startswith("_annotations")
    children = Counter(str(category["supercategory"]) for category in categories if category.get("supercategory"))

    def is_parent(category: Any) -> bool:
        is_project = from_roboflow and float(category["id"]) == 0 and len(categories) > 1
        return is_project or children[str(category["name"])] > (category.get("supercategory") == category["name"])

    return [category for category in categories if float(category["id"]) in used or not is_parent(category)]


def _by_number(numbered: Sequence[tuple[int, str]]) -> list[str] | None:
    """Order names by their numbers, if those count up from 0 or 1 without a gap."""
    numbers = sorted(number for number, _ in numbered)
    if not numbers or numbers[0] > 1 or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        return None
    return [name for _, name in sorted(numbered)]


def names_in(content: Any, path: PathLike = "") -> list[str] | None:
    """Find the class names in parsed YAML or JSON. None if it lists none."""
    if isinstance(content, list):
        return [str(name) for name in content] if all(isinstance(name, str | int) for name in content) else None
    if not isinstance(content, dict):
        return None
    if "categories" in content:
        return [str(category["name"]) for category in coco_classes(content, path)]
    for key in (*_NAME_KEYS, "_Attributes"):
        if isinstance(content.get(key), list | dict):
            return names_in(content[key])
    if not all(isinstance(value, str | int) for value in content.values()):
        return None
    if all(key.isdecimal() for key in content):
        return _by_number([(int(key), str(name)) for key, name in content.items()])
    if all(str(number).isdecimal() for number in content.values()):
        return _by_number([(int(number), name) for name, number in content.items()])
    return None


def _structured_names(content: Any, path: PathLike) -> list[str]:
    try:
        names = names_in(content, path)
    except (KeyError, TypeError, ValueError, AttributeError):
        names = None
    if names is None:
        raise YolotinyError(
            f"{path} is a structured file with no usable list of class names. "
            "Give it `names: [cat, dog]`, or write one name on each line of a text file."
        )
    return names


def _names_in_lines(text: str, path: PathLike) -> list[str]:
    lines = [line for line in map(clean_name, text.split("\n")) if line]
    numbered = [(int(match[1]), match[2]) for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    if len(numbered) != len(lines):
        numbered = [(int(match[2]), match[1]) for line in lines if (match := _NAME_THEN_NUMBER.fullmatch(line))]
    # Names such as `10 yuan` and `20 yuan` start with a number too, but do not count up.
    if len(numbered) == len(lines) and (names := _by_number(numbered)):
        return [name.rstrip(",").strip("\"'") for name in names]
    if re.match(r"\s*(<\?xml|<annotation|item\s*\{|classes\s*=|\[net)", text):
        return _structured_names(None, path)
    return lines


def _names_in_file(path: PathLike) -> list[str]:
    suffix = Path(path).suffix.lower()
    text = read_text(path, _MAX_JSON_BYTES if suffix == ".json" else SMALL_TEXT_BYTES)
    if suffix == ".json" or _JSON_START.match(text):
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise YolotinyError(f"{path} is not usable JSON: {gist(error)}. Correct it.") from error
        return _structured_names(content, path)
    if suffix in (".yaml", ".yml") or _YAML_KEY.search(text) or re.match(r"\s*(\['|\{\d+:)", text):
        from yolotiny.files.yaml_text import parse_yaml

        return _structured_names(parse_yaml(text, path), path)
    return _names_in_lines(text, path)


def _is_inline(text: str) -> bool:
    """Tell `cat,dog` or `face` from a path, even a mistyped one with a comma in it."""
    is_list = ("," in text and "\n" not in text) or text.isalpha()
    return is_list and not (os.path.exists(text) or text.lower().endswith(_FILE_SUFFIXES))


def read_labels(source: PathLike | Sequence[str]) -> tuple[str, ...]:
    """Read class names from a file, a comma-separated string, or a sequence. `coco` stands for COCO's 80."""
    if not isinstance(source, str | os.PathLike):
        found = [str(name) for name in source]
    elif str(source).lower() == "coco" and not os.path.isfile(source):
        found = _names_in_file(packaged(COCO_FILE))
    elif isinstance(source, str) and _is_inline(source):
        found = next(csv.reader([source]))
    else:
        found = _names_in_file(source)
    names = [name for name in map(clean_name, found) if name]
    if not names:
        raise YolotinyError(f"{source} holds no class names. Write one name on each line.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        log.warning("The labels repeat %s, so those classes cannot be told apart by name.", some(repeated))
    return tuple(names)


def spell_labels(labels: Sequence[str]) -> str:
    """Return the comma-separated form that `read_labels` accepts."""
    return ",".join('"' + name.replace('"', '""') + '"' if set(name) & set(',"') else name for name in labels)


def distinct_labels(labels: Sequence[str]) -> list[str]:
    """Return labels that can be keys: one that repeats an earlier one gets its number."""
    return [label if labels.index(label) == place else f"{label} ({place})" for place, label in enumerate(labels)]


def labels_text(labels: Sequence[str]) -> str:
    """Return a text with one label on each line, even if a label holds a line break."""
    return "".join(" ".join(label.splitlines()) + "\n" for label in labels)
