"""The bound on the caches that make a repeated call cheap."""

from __future__ import annotations

from typing import Any


def remember(cache: dict[Any, Any], key: Any, value: Any, limit: int) -> None:
    """Adds to a cache, whose older half goes when it is full."""
    if len(cache) >= limit:
        for old in list(cache)[: limit // 2]:
            cache.pop(old, None)
    cache[key] = value
