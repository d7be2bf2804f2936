import pytest
from hypothesis import given
from hypothesis import strategies as st

from yolotiny import YolotinyError
from yolotiny.support.text import read_labels, spell_labels

NAMES = ("红细胞", "white cell", "血小板")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("gap", ["\n", "\r\n", "\r", " \r\n\r\n"])
def test_labels_as_people_save_them(tmp_path, encoding, gap):
    (tmp_path / "my labels.txt").write_bytes(gap.join(NAMES).encode(encoding))
    assert read_labels(tmp_path / "my labels.txt") == NAMES


def test_western_accents_are_not_taken_for_chinese(tmp_path):
    (path := tmp_path / "l").write_bytes("crème\nforêts\n".encode("cp1252"))
    assert read_labels(path) == ("crème", "forêts")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("Größe".encode("cp1252"), "ambiguous"),
        (b"\n \n", "no class names"),
        (b"\x01\x02", "binary"),
        (b"a" * 2_000_000, "limit"),
    ],
    ids=range(4),
)
def test_unusable_labels_are_refused(tmp_path, content, words):
    (path := tmp_path / "l").write_bytes(content)
    with pytest.raises(YolotinyError, match=words):
        read_labels(path)


def test_paddles_numbered_label_list(tmp_path):
    (path := tmp_path / "l").write_text("0\tcat\n1\thot dog\n")
    assert read_labels(path) == ("cat", "hot dog")


@given(st.lists(st.text('ab ,"<', min_size=1).map(str.strip).filter(bool), min_size=2))
def test_spelled_labels_read_back(names):
    assert read_labels(spell_labels(names)) == tuple(names)


def test_a_missing_file_with_a_comma_is_not_a_list():
    with pytest.raises(YolotinyError, match="does not exist"):
        read_labels("cats,dogs.txt")
