"""The kernel cache. These tests also fail if the Numba internals that it relies on change."""

import runpy

import numpy as np
import pytest

from clmpy.numerics import compiled

SOURCE = """
from clmpy.numerics.compiled import POSITIONS, kernel
STEP = {}
@kernel(POSITIONS)
def shifted(positions):
    return positions[0] + STEP
"""
ZERO = np.zeros(1, dtype=np.int64)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    path = tmp_path / "module.py"
    path.write_text(SOURCE.format(1))
    return path


def imported(path):
    """Import as a new process would."""
    compiled._checksum.cache_clear()
    return runpy.run_path(str(path), run_name="__main__")["shifted"]


def cache_files(source):
    return {path: path.stat().st_ino for path in source.parent.rglob("*.nb[ic]")}


def test_a_second_import_loads_the_cache(source):
    assert imported(source)(ZERO) == 1
    written = cache_files(source)
    assert len(written) == 2
    assert all(imported(source).__qualname__ in path.name for path in written)
    assert imported(source)(ZERO) == 1
    assert cache_files(source) == written


def test_an_upgrade_before_the_first_call_does_not_cache_old_code_as_new(source):
    old = imported(source)
    source.write_text(SOURCE.format(2))
    assert old(ZERO) == 1
    assert imported(source)(ZERO) == 2


def test_shared_sources_are_part_of_the_key(source, monkeypatch):
    shared = source.with_name("shared.py")
    monkeypatch.setattr(compiled, "_SHARED_SOURCES", (shared,))
    shared.write_text("old")
    old = imported(source)
    shared.write_text("new")
    assert imported(source).__qualname__ != old.__qualname__


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
@pytest.mark.parametrize("kept", [0, 40])
def test_a_damaged_cache_file_is_replaced(source, suffix, kept):
    imported(source)(ZERO)
    (path,) = source.parent.rglob(f"*{suffix}")
    path.write_bytes(path.read_bytes()[:kept])
    assert imported(source)(ZERO) == 1
    assert path.stat().st_size > kept


def test_a_kernel_without_a_source_file_compiles():
    exec(SOURCE.format(3), namespace := {})
    assert namespace["shifted"](ZERO) == 3


def test_positions_may_have_32_bits(source):
    assert imported(source)(np.array([4], dtype=np.int32)) == 5
