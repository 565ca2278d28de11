from harness.utils.caching import ByteLimitedCache


def test_cache_keeps_the_first_entries_that_fit():
    cache = ByteLimitedCache(10)
    for key, byte_count in {"a": 6, "b": 5, "c": 4, "d": 1}.items():
        cache.put(key, key.upper(), byte_count)
    assert list(map(cache.get, "abcd")) == ["A", None, "C", None]


def test_replacing_and_clearing_release_bytes():
    cache = ByteLimitedCache(10)
    cache.put("a", 1, 10)
    cache.put("a", 2, 10)
    assert cache.get("a") == 2
    cache.clear()
    cache.put("b", 3, 10)
    assert (cache.get("a"), cache.get("b")) == (None, 3)
