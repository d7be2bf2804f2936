import os

from yolotiny.files import cache


def test_the_oldest_entries_go_beyond_the_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "_MOST_BYTES", 2500)
    for age, key in enumerate("abc"):
        cache.remember(key, key.encode() * 1000)
        os.utime(cache._file(key), (age, age))
    assert [cache.recall(key) for key in "abc"] == [None, b"b" * 1000, b"c" * 1000]
