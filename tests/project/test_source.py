"""What the source of lineage.py keeps to: its imports, its layers and the Pythons it parses on."""

import ast
import re
import sys
from collections import Counter

from helpers import (
    SCRIPT,
    driver,
    source_tree,
    spawn,
    write,
)

import lineage


def test_only_the_standard_library_is_imported():
    nodes = list(ast.walk(source_tree()))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {module.partition(".")[0] for module in modules} <= sys.stdlib_module_names


def sections_by_group():
    """Each section's group in the module's map, and its code."""
    groups, group = [], "top"
    for line in lineage.__doc__.splitlines():
        if re.fullmatch(r"[A-Z][a-z ]+:", line):
            group = line
        elif re.match(r" ?\d+\. ", line):
            groups.append(group)
    _, *texts = re.split(r"(?m)^# ==== \d+\. .*$", SCRIPT.read_text(encoding="utf-8"))
    return list(zip(groups, map(ast.parse, texts), strict=True))


def defined_in(section):
    names = {node.name for node in section.body if hasattr(node, "name")}
    for node in section.body:
        for target in getattr(node, "targets", [getattr(node, "target", ast.Pass())]):
            names |= {name.id for name in ast.walk(target) if isinstance(name, ast.Name)}
    return names


def names_used_in(section):
    """An annotation calls nothing."""
    nodes = list(ast.walk(section))
    hints = [getattr(node, key, None) for node in nodes for key in ("annotation", "returns")]
    in_hints = {id(part) for hint in hints if hint for part in ast.walk(hint)}
    return {node.id for node in nodes if isinstance(node, ast.Name) and id(node) not in in_hints}


def calls_against_the_map():
    _records, *sections = sections_by_group()
    found = {}
    for place, (group, section) in enumerate(sections):
        used = names_used_in(section)
        for other_place, (other_group, other) in enumerate(sections):
            if group == "Around the engine:" and other_group == "The engine:":
                continue
            is_above = other_place < place and group != "Outside:"
            is_beyond_the_engine = group == "The engine:" and other_group == "Around the engine:"
            is_outside = other_group == "Outside:" and group not in ("top", "Outside:")
            names = {name for name in used & defined_in(other) if name[0] == "_"}
            if names and (is_above or is_beyond_the_engine or is_outside):
                found[place + 2, other_place + 2] = names
    return found


def test_calls_go_down_the_map():
    assert calls_against_the_map() == {}


def test_no_two_sections_define_one_name():
    names = Counter(name for _, section in sections_by_group() for name in defined_in(section))
    assert [name for name, sections in names.items() if sections > 1] == []


def test_the_map_sends_a_reader_to_the_right_section():
    sections = [defined_in(section) for _, section in sections_by_group()]
    places = re.findall(r"`(\w+)` \((?:end of )?(\d+)\)", lineage.__doc__)
    assert len(places) > 10
    assert [name for name, number in places if name not in sections[int(number) - 1]] == []


def test_an_older_python_gets_one_line_and_exit_2():
    script = write("old.py", "import sys\nsys.version_info = (3, 10, 14)\n")
    script.write_text(script.read_text() + driver("").read_text())
    outcome = spawn("--version", script=script)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert "3.11" in outcome.err


def test_an_older_python_can_parse_the_file_and_so_reach_that_line():
    assert source_tree().body


def test_the_module_never_names_eval():
    names = {node.id for node in ast.walk(source_tree()) if isinstance(node, ast.Name)}
    assert names & {"eval", "exec", "compile"} == set()


def test_no_pattern_of_the_module_is_possessive():
    # Python 3.11.0 to 3.11.4 match such patterns wrongly.
    texts = [node.value for node in ast.walk(source_tree()) if isinstance(node, ast.Constant)]
    possessive = re.compile(r"[\w)\].](?:[*+?]|\{[\d,]+\})\+")
    assert [text for text in texts if isinstance(text, str) and possessive.search(text)] == []
