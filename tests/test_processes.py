"""Fits in other processes and threads give what they give here, without taking extra cores."""

import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numba
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from threadpoolctl import threadpool_info, threadpool_limits

from clmpy import Control, clm, clmm
from clmpy.numerics import threads

# From 3.12, Python warns of any fork while another thread is alive, even an idle one.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

MODELS = {
    "splines": (clm, "y ~ bs(x, df=4, lower_bound=-9, upper_bound=9) + poly(z, 2)", {}),
    "contrasts": (clm, "y ~ C(f, Treatment('b')) * center(x) + C(z > 0, Sum) + np.exp(z / 9)", {}),
    "sides": (clm, "y ~ x + offset(z / 2)", {"scale": "standardize(z)", "nominal": "f"}),
    "robust": (clm, "y ~ x + z", {"link": "log-gamma", "threshold": "symmetric", "cluster": "g"}),
    "crossed": (clmm, "y ~ cr(x, df=3, constraints='center') + (1 + z | g) + (1 | h)", {}),
    "quadrature": (clmm, "y ~ scale(x) + C(f, Helmert) + (1 | g)", {"nAGQ": 5}),
}
PATIENCE = 300  # seconds, so that a deadlock fails the test


def ratings(n=500, seed=0):
    rng = np.random.default_rng(seed)
    x, z, g, h = *rng.normal(size=(2, n)), rng.integers(20, size=n), rng.integers(6, size=n)
    effects = rng.normal(size=(3, 20))
    latent = x + (0.5 + effects[0, g] / 2) * z + effects[1, g] + effects[2, h]
    y = np.digitize(latent + rng.logistic(size=n), [-1.5, 0, 1.5])
    return pd.DataFrame({"y": y, "x": x, "z": z, "f": rng.choice(list("abc"), n), "g": g, "h": h})


def fit_of(name):
    function, formula, options = MODELS[name]
    return function(formula, ratings(), **options)


def tables_of(fit):
    """Use the lazy attributes, the transforms' memory on other rows, and a refit."""
    assert "log-likelihood" in fit.summary().as_text().lower()
    return [fit.tidy(), fit.predict_ci(ratings(7, seed=1)), fit.update(link="probit").tidy()]


def assert_same(first, second):
    for one, other in zip(first, second, strict=True):
        assert_frame_equal(one, other, rtol=1e-9)


def large_fit(n_threads=2):
    """Fit enough rows for several batches."""
    return clm("y ~ x + z", ratings(70_000), control=Control(threads=n_threads)).params


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def threads_at_work():
    """Return the names of the helpers that a default fit starts, and BLAS's count in a batch."""
    large_fit(None)
    helpers = [thread.name for thread in threading.enumerate() if thread.name.startswith("clmpy")]
    with threadpool_limits(2, "blas"):
        (inside,) = threads.map_batches(lambda _: blas_threads(), [0], None)
    return helpers, inside


@pytest.fixture(scope="module")
def expected():
    return {name: tables_of(fit_of(name)) for name in MODELS}


@pytest.mark.parametrize("name", MODELS)
def test_copies_before_and_after_use(name, expected):
    fit = fit_of(name)
    fresh = [pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit)]
    tables_of(fit)
    for each in [*fresh, pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit)]:
        assert_same(tables_of(each), expected[name])


def test_what_a_fit_returns_pickles_too():
    fit = fit_of("quadrature")
    means, resamples, summary = fit.marginal_means("f"), fit.bootstrap(3, seed=0), fit.summary()
    profile = fit.profile()
    back = pickle.loads(pickle.dumps([means, resamples, profile, summary]))
    assert_frame_equal(back[0].contrasts(), means.contrasts())
    assert_frame_equal(back[1].draws, resamples.draws)
    assert_frame_equal(back[2].table, profile.table)
    assert back[3].as_html() == summary.as_html()


def check_workers(run, expected):
    """`run(function, *arguments)` calls a function in another process."""
    assert run(os.getpid) != os.getpid()
    assert run(threads_at_work) == ([], {1})
    for name in MODELS:
        assert_same(tables_of(run(fit_of, name)), expected[name])
        assert_same(run(tables_of, fit_of(name)), expected[name])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_after_the_parent_has_used_its_threads(method, expected, monkeypatch):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this platform cannot {method}")
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    params = large_fit()
    assert any(thread.name.startswith("clmpy") for thread in threading.enumerate())
    with multiprocessing.get_context(method).Pool(1) as pool:

        def run(function, *arguments):
            return pool.apply_async(function, arguments).get(PATIENCE)

        check_workers(run, expected)
        assert_allclose(run(large_fit), params, rtol=1e-12)
        assert run(threads_at_work)[0], "a worker that asks for threads gets them"


def test_joblib_with_arrays_mapped_read_only(expected):
    params = large_fit()
    with (
        joblib.parallel_config("loky", inner_max_num_threads=1),
        joblib.Parallel(2, max_nbytes=100, timeout=PATIENCE) as parallel,
    ):

        def run(function, *arguments):
            return parallel([joblib.delayed(function)(*arguments)])[0]

        check_workers(run, expected)
        assert_allclose(run(large_fit), params, rtol=1e-12)


def test_a_worker_takes_the_threads_that_it_is_given(monkeypatch):
    monkeypatch.setattr(multiprocessing, "parent_process", multiprocessing.current_process)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 3)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    meeting = threading.Barrier(3, timeout=PATIENCE)
    assert sorted(threads.map_batches(lambda _: meeting.wait(), range(3), None)) == [0, 1, 2]


@pytest.fixture
def threaded_blas():
    """Return BLAS two threads, from a thread that ends: a live one would keep sole control."""
    before = threadpool_info()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(threadpool_limits, 2, "blas").result()
    yield blas_threads()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(threadpool_limits, before).result()


def test_fits_from_several_threads_at_once(expected, threaded_blas):
    params, shared = large_fit(1), fit_of("crossed")
    with ThreadPoolExecutor(4) as pool:
        large = [pool.submit(large_fit, n_threads) for n_threads in (2, 1, 2, 3)]
        fits = list(pool.map(fit_of, MODELS))
        for name, tables in zip(MODELS, pool.map(tables_of, fits), strict=True):
            assert_same(tables, expected[name])
        for tables in pool.map(tables_of, [shared] * 3):
            assert_same(tables, expected["crossed"])
        for future in large:
            assert_array_equal(future.result(), params)
        assert blas_threads() == threaded_blas
        with threadpool_limits(1, "blas"):  # no thread of the pool has kept control
            assert blas_threads() == {1}


def test_blas_gets_its_threads_back_when_the_first_to_come_is_the_first_to_leave(threaded_blas):
    first_in, second_in = threading.Event(), threading.Event()

    def first(_):
        first_in.set()
        second_in.wait(PATIENCE)
        raise ArithmeticError(blas_threads())

    def second(_):
        second_in.set()
        return failing.exception(PATIENCE).args

    with ThreadPoolExecutor(1) as pool:
        failing = pool.submit(threads.map_batches, first, [0], 1)
        first_in.wait(PATIENCE)
        assert threads.map_batches(second, [0], 1) == [({1},)]
        assert blas_threads() == threaded_blas


def run_script(code, **environment):
    command, env = [sys.executable, "-c", code], os.environ | environment
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)


def test_a_thread_that_outlives_the_main_one_can_fit():
    code = """
import threading, numpy, clmpy
data = {"x": numpy.cos(range(40_000)), "y": numpy.arange(40_000) % 3}
def fit():
    print(clmpy.clm("y ~ x", data, control=clmpy.Control(threads=2)).llf)
fit()
threading.Thread(target=lambda: (threading.main_thread().join(), fit())).start()
"""
    early, late = run_script(code).stdout.split()
    assert early == late


def test_switching_numba_off_is_named_as_the_cause():
    code = "import clmpy; clmpy.clm('y ~ 1', {'y': [1, 2, 2, 3]})"
    assert "Unset NUMBA_DISABLE_JIT" in run_script(code, NUMBA_DISABLE_JIT="1").stderr
