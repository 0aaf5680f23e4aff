"""The fixture that installing unigraph gives to other projects' tests."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

import unigraph as ug


@pytest.fixture
def unigraph_rehearsal(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Rehearse captures on the cpu backend. A graphed function that would run eagerly raises."""
    from unigraph.capture import session  # here, since pytest imports this module at every start

    monkeypatch.setenv("UNIGRAPH_BACKEND", "cpu")  # for the test's threads and processes
    monkeypatch.setenv("UNIGRAPH_FALLBACK", "raise")
    monkeypatch.delenv("UNIGRAPH_DISABLE", raising=False)
    with ug.use_backend("cpu"):
        yield
    if capture := session.active:
        capture.abort()
        pytest.fail("The test left a capture open. Call capture_end, or use `with ug.graph`.")
