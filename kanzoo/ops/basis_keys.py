"""Gives each basis a string key. Registered operators take no Python objects, so operations refer to a basis by key."""

import threading

from kanzoo.bases import Basis

_KEYS: dict[Basis, str] = {}
_BASES: dict[str, Basis] = {}
_LOCK = threading.Lock()


def get_basis_key(basis: Basis) -> str:
    """Return a key that is valid in this process, and that only equal bases share."""
    with _LOCK:
        if basis not in _KEYS:
            # A class that is defined again, as in a notebook, has the old one's `repr`.
            key = f"{basis!r}#{len(_BASES)}" if repr(basis) in _BASES else repr(basis)
            _BASES[key], _KEYS[basis] = basis, key
        return _KEYS[basis]


def get_basis(key: str) -> Basis:
    return _BASES[key]
