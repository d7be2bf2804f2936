import pytest
from hypothesis import given
from hypothesis import strategies as st

from yolotiny import YolotinyError
from yolotiny.files.labels import read_labels, spell_labels

NAMES = ("红细胞", "white cell", "血小板")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("gap", ["\n", "\r\n", "\r", " \r\n\r\n"])
def test_labels_as_people_save_them(tmp_path, encoding, gap):
    (tmp_path / "my labels.txt").write_bytes(gap.join(NAMES).encode(encoding))
    assert read_labels(tmp_path / "my labels.txt") == NAMES


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ("круг", "квадрат", "треугольник")),
        ("cp1251", ("Кошка", "мяч")),
        ("cp1252", ("crème", "forêts")),
        ("cp1252", ("Größe",)),
        ("gbk", ("猫", "狗")),
        ("cp949", ("고양이", "개", "사람")),
    ],
)
def test_short_lists_in_the_code_pages_of_windows(tmp_path, caplog, encoding, names):
    (path := tmp_path / "l").write_bytes("\r\n".join(names).encode(encoding))
    assert read_labels(path) == names
    assert "is not UTF-8" in caplog.text


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n \n", "no class names"),
        (b"\x01\x02", "binary"),
        (b"a" * 2_000_000, "limit"),
    ],
    ids=range(3),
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


def test_one_word_is_one_label_unless_a_file_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_labels("face") == ("face",)
    (tmp_path / "face").write_text("left\nright\n")
    assert read_labels("face") == ("left", "right")
