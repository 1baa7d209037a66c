import dataclasses

import pytest

from promptlab.experiments.profiles import PROFILES


@pytest.fixture
def patch_smoke_profile(monkeypatch):
    """patch_smoke_profile(method, **changes) changes one method's settings in the smoke profile, and returns it."""

    def patch(method, **changes):
        settings = dataclasses.replace(getattr(PROFILES["smoke"], method), **changes)
        monkeypatch.setitem(PROFILES, "smoke", dataclasses.replace(PROFILES["smoke"], **{method: settings}))
        return PROFILES["smoke"]

    return patch
