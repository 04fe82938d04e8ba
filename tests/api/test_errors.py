"""Bad input is refused at trace time, with lax's exception type and a message that names the argument."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxconv


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def trace(function, lhs=None, rhs=None, **changes):
    arguments = {"window_strides": (1, 1), "padding": "VALID"} | changes
    return jax.jit(lambda lhs, rhs: function(lhs, rhs, **arguments)).trace(
        lhs or array(2, 6, 8, 8), rhs or array(4, 6, 3, 3)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rhs": array(4, 5, 3, 3)}, r"lhs feature dimension.*rhs input feature dimension.*5"),
        ({"rhs": array(4, 6, 3)}, r"lhs and rhs .*\(4, 6, 3\)"),
        (
            {"rhs": array(4, 6, 3, 3, dtype="bfloat16")},
            "lhs and rhs must have the same dtype, got float32 and bfloat16",
        ),
        ({"feature_group_count": 4}, "feature_group_count.*4"),
        ({"feature_group_count": 3, "rhs": array(4, 2, 3, 3)}, "feature_group_count.*4"),
        ({"feature_group_count": 0}, "feature_group_count.*0"),
        ({"batch_group_count": 4}, "batch_group_count.*4"),
        (
            {"batch_group_count": 2, "feature_group_count": 2, "rhs": array(4, 3, 3, 3)},
            "batch_group_count and feature_",
        ),
        ({"window_strides": (0, 1)}, r"window_strides must be .*positive.*\(0, 1\)"),
        ({"window_strides": (1,)}, r"window_strides must be a sequence of 2 .*\(1,\)"),
        ({"window_strides": 2}, "window_strides must be a sequence.*2"),
        ({"rhs_dilation": (0, 1)}, r"rhs_dilation must be .*\(0, 1\)"),
        ({"lhs_dilation": (1, -1), "padding": [(0, 0)] * 2}, r"lhs_dilation must be .*\(1, -1\)"),
        ({"padding": "FULL"}, "padding must be one of SAME, SAME_LOWER, VALID.*'FULL'"),
        ({"padding": [(1, 1)]}, r"padding must be .*2 \(low, high\) pairs.*\[\(1, 1\)\]"),
        ({"padding": [1, 1]}, r"padding.*\[1, 1\]"),
        ({"padding": [(-5, -5), (0, 0)]}, "padding.*-5"),
        ({"padding": "SAME", "lhs_dilation": (2, 2)}, "String padding"),
        ({"dimension_numbers": ("NCHW", "OIHW", "NCH")}, "dimension_numbers"),
        ({"precision": "best"}, "(?s)Precision argument.*best"),
        ({"preferred_element_type": jnp.int32}, "preferred_element_type"),
    ],
    ids=lambda value: "" if isinstance(value, str) else repr(value),
)
def test_what_lax_refuses(changes, message):
    with pytest.raises(Exception) as theirs:  # noqa: PT011
        trace(lax.conv_general_dilated, **changes).lower().compile()
    with pytest.raises(theirs.type, match=message):
        trace(jaxconv.conv_general_dilated, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lhs": array(2**30 + 1, 6, 3, 3)}, r"an axis of lhs.*at most 2\*\*30"),
        ({"lhs": array(2**20, 6, 2**10, 2**10)}, r"elements of lhs.*at most 2\*\*40"),
        ({"window_strides": (2**31, 1)}, r"window_strides\[0\] is 2147483648"),
        ({"rhs_dilation": (1, 2**30)}, r"rhs_dilation\[1\]"),
        ({"padding": [(2**30, -(2**30)), (0, 0)]}, r"padding\[0\]"),
    ],
)
def test_sizes_past_the_limits(changes, message):
    with pytest.raises(ValueError, match=message):
        trace(jaxconv.conv_general_dilated, **changes)


def test_text_is_no_number():
    with pytest.raises(TypeError, match=r"window_strides.*'1; int x'"):
        trace(jaxconv.conv_general_dilated, window_strides=("1; int x", 1))


def test_an_operand_must_be_an_array():
    with pytest.raises(TypeError, match="lhs must be an array, got a list"):
        jaxconv.conv_general_dilated([[[1.0]]], jnp.ones((1, 1, 1)), (1,), "VALID")


def test_the_gradient_passes_check_their_shapes():
    rhs, cotangent = jnp.ones((4, 6, 3)), jnp.ones((2, 4, 5))
    with pytest.raises(ValueError, match=r"cotangent must have the result's shape, \(2, 4, 6\), got \(2, 4, 5\)"):
        jaxconv.conv_backward_data(cotangent, rhs, (2, 6, 8), (1,), "VALID")
    with pytest.raises(TypeError, match="rhs_shape must be a sequence of sizes, got 3"):
        jaxconv.conv_backward_weight(jnp.ones((2, 6, 7)), cotangent, 3, (1,), "VALID")
    with pytest.raises(TypeError, match=r"cotangent must be a floating-point.*int32"):
        jaxconv.conv_backward_data(cotangent.astype("int32"), rhs, (2, 6, 7), (1,), "VALID")


def test_bad_options():
    with pytest.raises(TypeError, match="strict must be True or False, got 'yes'"):
        jaxconv.options(strict="yes")
    with pytest.raises(ValueError, match=r"target must be one of .*sm_90a.*got 'h100'"):
        jaxconv.options(target="h100")
