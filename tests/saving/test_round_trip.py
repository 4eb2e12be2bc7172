"""What is saved comes back the same."""

import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import sparse
from sklearn.gaussian_process import kernels as gp
from sklearn.model_selection import GroupKFold

import kernax as kx

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 30, 2))


@pytest.fixture(scope="module")
def again(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "object.safetensors"

    def round_trip(obj, custom=None):
        kx.save(obj, path, custom)
        return kx.load(path, custom)

    return round_trip


def test_a_large_array_is_stored_once(tmp_path):
    kx.save(kx.Precomputed(np.eye(200)) + kx.Precomputed(np.eye(200)), tmp_path / "kernel")
    assert (tmp_path / "kernel").stat().st_size < 1.01 * 8 * 200**2


def test_a_mesh_is_left_behind(again):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "devices")
    assert again(kx.ConjugateGradient(1e-6, mesh=mesh)) == kx.ConjugateGradient(1e-6)


def test_models_and_objectives_keep_their_structure(again):
    kernel = 2.0 * kx.Matern(nu=1.5).on([1]) ** 2 + kx.SpectralMixture(2) * kx.Polynomial(2)
    batch = jax.tree.map(lambda leaf: np.stack([leaf, -leaf]), kx.Ridge(kernel, solver=kx.Eigen()))
    originals = [kernel, batch, kx.KFold(groups=["a", "b"]), kx.Holdout(X, Y, score="log_density"), kx.GCV()]
    assert eqx.tree_equal(again(originals), originals, typematch=True)


def test_scikit_learn_objects(again):
    kernel = gp.ConstantKernel(2.0) * gp.Matern([1.0, 2.0], nu=np.inf) ** 2 + gp.WhiteKernel(0.1, "fixed")
    matrix, state = sparse.csc_matrix(X), np.random.RandomState(3)
    loaded = again([kernel, kx.KFold(GroupKFold(3)), matrix, state])
    assert loaded[0] == kernel and loaded[1].k.get_n_splits() == 3
    assert type(loaded[2]) is sparse.csc_matrix and (loaded[2] != matrix).nnz == 0
    assert loaded[3].normal() == state.normal()


TEXT = st.text('a"\\\0\nλ😀')
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.sets(st.integers(), max_size=1),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(TEXT | st.integers(), inner),
    max_leaves=8,
)


@given(PLAIN)
def test_plain_data(again, value):
    assert repr(again(value)) == repr(value)


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f4", ">f8", "M8[ns]", "m8[D]", "U3"])
@given(data=st.data())
def test_arrays_of_any_type_and_layout(again, dtype, data):
    array = data.draw(arrays.arrays(dtype, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)))
    views = [array, array.T, np.broadcast_to(array, (2, *array.shape)), np.atleast_1d(array)[::-1], array[()]]
    for view, loaded in zip(views, again(views), strict=True):
        np.testing.assert_array_equal(loaded, view)
        assert type(loaded) is type(view) and loaded.shape == view.shape and loaded.dtype.kind == view.dtype.kind
        assert not isinstance(loaded, np.ndarray) or loaded.flags.writeable


class Cauchy(kx.Kernel):
    width: jax.Array = kx.positive(1.0)

    def evaluate(self, x, z):
        return 1 / (1 + jnp.sum((x - z) ** 2) / self.width**2)


def network(seed, activation=jax.nn.tanh):
    return eqx.nn.MLP(2, 2, 4, 1, activation, key=jax.random.key(seed))


def test_a_users_code_comes_from_custom_and_its_weights_from_the_file(tmp_path):
    kernel = Cauchy(3.0).after(network(0)).after(jnp.sin)
    kx.save(kernel, tmp_path / "kernel")
    with pytest.raises(ValueError, match=r"not part of kernax: \['Cauchy', .*'MLP', .*'sin', 'tanh'\]"):
        kx.load(tmp_path / "kernel")
    with pytest.raises(ValueError, match=r"not part of kernax: \['tanh'\]"):
        kx.load(tmp_path / "kernel", custom=[Cauchy, network(1, jax.nn.relu), jnp.sin])
    loaded = kx.load(tmp_path / "kernel", custom=[Cauchy, network(1), jnp.sin])
    np.testing.assert_array_equal(loaded(X), kernel(X))


def test_functions_of_the_same_name_must_be_told_apart(again):
    first, second = (lambda x: x), (lambda x: 2 * x)
    kernel = kx.RBF().after(first) + kx.RBF().after(second)
    with pytest.raises(ValueError, match=r"both called '.*<lambda>'"):
        again(kernel)
    assert [term.function for term in again(kernel, {"one": first, "two": second}).terms] == [first, second]


def test_a_subclass_is_not_taken_for_its_parent(again):
    class RBF(kx.RBF):
        pass

    with pytest.raises(ValueError, match=r"not part of kernax: \['RBF'\]"):
        again(RBF())
    assert type(again(RBF(), RBF)) is RBF


def test_any_other_object_is_saved_as_a_reference_only_on_request(again):
    thing, function = object(), functools.partial(max, 1)
    with pytest.raises(ValueError, match=r"Cannot save list\.0: the format has no object"):
        again([thing])
    assert again([thing, function], {"thing": thing, "function": function}) == [thing, function]


@pytest.mark.parametrize(
    "value", [np.ones(2, complex), np.ma.masked_invalid([np.nan]), jax.tree_util.Partial(jnp.dot, np.ones(2))]
)
def test_refuses_what_it_would_lose(again, value):
    with pytest.raises(ValueError, match="Cannot save"):
        again(value)


def test_a_fit_opens_where_tiles_have_another_size(tmp_path, monkeypatch):
    inputs = np.linspace(0, 5, 40)
    fit = kx.Ridge(kx.RBF(), 0.1, mean="constant").fit(inputs, np.sin(inputs))
    expected = fit.predict(inputs + 0.1), fit.variance(inputs + 0.1), fit.coef
    kx.save(fit, tmp_path / "fit")
    pickled = pickle.dumps(fit)
    monkeypatch.setattr("kernax.linalg.tiles._CPU_TILES", ((np.inf, (48,)),))
    for opened in (kx.load(tmp_path / "fit"), pickle.loads(pickled)):
        found = opened.predict(inputs + 0.1), opened.variance(inputs + 0.1), opened.coef
        np.testing.assert_allclose(found, expected, atol=1e-12)
