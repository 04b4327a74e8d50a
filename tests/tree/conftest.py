"""A timeout for tree growth, since compiled code cannot be interrupted."""

import threading

import pytest

from stagewise.tree.builder import TreeBuilder

GROWTH_TIMEOUT_SECONDS = 5


@pytest.fixture
def growth_timeout(monkeypatch):
    """Cancel a tree whose growth does not terminate, so that the test fails instead of hanging."""
    grow = TreeBuilder.grow

    def grow_with_timeout(builder, seed):
        timer = threading.Timer(GROWTH_TIMEOUT_SECONDS, builder.cancel)
        timer.start()
        try:
            tree = grow(builder, seed)
        finally:
            timer.cancel()
        assert not builder.grower.cancelled[0], f"growth exceeded {GROWTH_TIMEOUT_SECONDS} s"
        return tree

    monkeypatch.setattr(TreeBuilder, "grow", grow_with_timeout)
