"""The fused reductions agree with NumPy's, and spare the step its scratch memory."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nmlr
from nmlr._reductions import any_element, total

SHAPES = st.sampled_from([(), (0,), (7,), (3, 0), (2, 3, 5), (300, 300), (100_000,)])


@given(SHAPES, st.integers(0, 99))
def test_total(shape, seed):
    terms = np.random.default_rng(seed).normal(1, 2, shape).astype(np.float32)
    assert total(jnp.asarray(terms)) == pytest.approx(terms.sum(dtype=float), 1e-4, 1e-5)


@given(SHAPES, st.integers(0, 200))
def test_any_element(shape, index):
    mask = np.arange(np.prod(shape)).reshape(shape) == index**3
    assert any_element(jnp.asarray(mask)) == mask.any()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It is about how a CPU fuses.")
def test_a_step_stores_no_mask_of_the_params():
    w = jnp.ones((512, 512))
    tx = nmlr.nonmonotone(optax.sgd(0.1), every=10, heldout_fn=lambda w: w[0, 0])

    def step(w, state, grads):
        updates, state = tx.update(grads, state, w)
        return w + updates, state

    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(w, tx.init(w), w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.size / 4
