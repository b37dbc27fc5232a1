"""The object store. Each case takes the coordinator's Store, and the Http of workers and clients."""

import pytest

from gpuq_sdk.errors import UnavailableError


def case_objects_are_listed_by_prefix_until_they_are_deleted(store, http):
    for key in ("a/1", "a/deep/2", "ab"):
        store.put(key, key.encode())
    assert store.sizes("a/") == {"1": 3, "deep/2": 8}
    assert (store.get("ab"), store.get("a/deep/2", 3), store.get("a")) == (b"ab", b"a/d", None)
    store.delete(["a/1", "never there"])
    assert store.sizes("a") == {"/deep/2": 8, "b": 2}


def case_a_signed_url_allows_one_method_on_one_object(store, http):
    to_read, to_write, ca = store.sign("GET", "k"), store.sign("PUT", "k"), store.access.ca
    assert http.get(to_read, ca, 100) is None
    for content in (b"first", b"second"):
        http.put(to_write, ca, content, lambda: None)
        assert http.get(to_read, ca, 100) == store.get("k") == content
    with pytest.raises(UnavailableError, match="403 SignatureDoesNotMatch"):
        http.put(to_read, ca, b"third", lambda: None)
    assert http.get(to_read, ca, 3) == b"sec"
