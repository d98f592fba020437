import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from diffpolicy_client.wire import pack, unpack

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
ARRAY = {b"__ndarray__": True, b"data": b"\x00\x00\x80\x3f\x00\x00\x00\x40", b"dtype": "<f4", b"shape": [1, 2]}


def test_arrays_and_scalars_have_openpis_layout():
    scalar = {b"__npgeneric__": True, b"data": 3, b"dtype": "<i2"}
    on_the_wire = msgpack.packb({"a": ARRAY, "nested": {"b": [scalar]}, "prompt": "pick"})
    message = unpack(on_the_wire)
    assert message["a"].tolist() == [[1, 2]]
    assert message["nested"]["b"][0].dtype == np.int16
    assert pack(message) == on_the_wire


@quick
@given(
    arrays.arrays(
        arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.boolean_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
    )
)
def test_an_array_survives_whatever_its_byte_order_and_strides(values):
    np.testing.assert_array_equal(unpack(pack({"a": values.T}))["a"], values.T, strict=True)


@pytest.mark.parametrize("values", [np.array([None]), np.zeros(1, complex), np.zeros(1, "f4,f4")])
def test_only_plain_arrays_are_sent(values):
    with pytest.raises(ValueError, match="dtype"):
        pack({"a": values})


@pytest.mark.parametrize(
    "change",
    [{b"dtype": "O"}, {b"dtype": "<c8"}, {b"dtype": [["a", "O"]]}, {b"shape": [10**15]}, {b"shape": 2}, {b"data": 8}],
)
def test_a_damaged_array_is_refused_by_its_key(change):
    with pytest.raises(ValueError, match="'joints' is not a well-formed array"):
        unpack(msgpack.packb({"joints": ARRAY | change}))


def test_a_message_cannot_swell_in_memory():
    with pytest.raises(ValueError, match="send large values as arrays"):
        unpack(msgpack.packb({"a": [[{}] * 1000] * 1000}))


@quick
@given(st.integers(0, 50), st.integers(0, 4), st.binary(max_size=4))
def test_a_damaged_message_raises_nothing_but_value_errors(start, length, replacement):
    whole = pack({"a": np.zeros(2), "b": np.float32(1)})
    try:
        message = unpack(whole[:start] + replacement + whole[start + length :])
    except ValueError as error:
        assert len(str(error)) < 400
    else:
        assert isinstance(message, dict)
