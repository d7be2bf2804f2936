"""What any release offered to programs keeps working."""

import json
from pathlib import Path

import pytest

from tests.compatibility import surface

RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("release-*.json"))}


def assert_nothing_is_gone(part, now):
    for release, offered in RELEASES.items():
        for name, entries in offered.get(part, {}).items():
            assert set(entries) - set(now[name]) == set(), (release, name)


@pytest.mark.parametrize("release", RELEASES)
def test_signatures_keep_their_order_and_defaults(release):
    now = surface.signatures()
    assert_nothing_is_gone("signatures", now)
    for name, released in RELEASES[release]["signatures"].items():
        positional = [parameter for parameter in released if "positional_or_keyword" in parameter]
        assert now[name][: len(positional)] == positional
        assert not [added for added in set(now[name]) - set(released) if added.endswith("required")]


def test_flags_keep_their_defaults():
    assert_nothing_is_gone("flags", surface.flags())


def test_json_keys_keep_their_types(cli, tmp_path):
    assert_nothing_is_gone("json", surface.json_keys(cli, tmp_path))


def test_results_keep_their_attributes(own_bundle):
    assert_nothing_is_gone("members", surface.members(own_bundle))


def test_the_older_name_of_a_format_still_draws_images(cli, bundle, tmp_path):
    assert cli("predict", bundle, "demo", "--out", tmp_path, "--format", "Pictures,csv").status == 0
    assert list(tmp_path.glob("*.jpg"))
