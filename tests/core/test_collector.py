"""Importing clmpy and loading its kernels leave the garbage collector as they found it."""

import gc

import pytest

from clmpy.numerics.collector import uncollected


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("frozen", [True, False])
def test_the_collector_is_left_as_it_was(enabled, frozen):
    try:
        gc.enable() if enabled else gc.disable()
        gc.freeze() if frozen else gc.unfreeze()
        with pytest.raises(ImportError), uncollected():
            raise ImportError
        assert (gc.isenabled(), gc.get_freeze_count() > 0) == (enabled, frozen)
    finally:
        gc.unfreeze()
        gc.enable()
