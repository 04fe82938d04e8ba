"""Small layers chosen to reach each path of the kernels, each with its settings for `check_layer`."""

from functools import cache

from jaxconv.problem import Pass
from tests.harness import families_serving, layer

BOTH = ((0, 0),)
LAYERS = {
    "3x3": (layer(3, (13, 11), 64, 64, (3, 3)), {}),
    "wide": (layer(2, (15, 14), 136, 272, (1, 3)), {"dtype": "float16"}),
    "pointwise": (layer(5, (12, 11), 72, 160, (1, 1)), {}),
    "pointwise_strided": (layer(4, (17, 16), 64, 32, (1, 1), window_strides=(2, 2)), {}),
    "strided": (layer(3, (22, 19), 32, 48, (3, 4), window_strides=(2, 3)), {}),
    "strided_dilated": (layer(2, (300,), 16, 24, (3,), window_strides=(4,), rhs_dilation=(6,), padding=[(9, -2)]), {}),
    "transposed": (layer(2, (9, 10), 40, 16, (4, 2), lhs_dilation=(2, 3), padding=[(2, 2), (0, 3)]), {}),
    "causal_3d": (layer(1, (3, 20, 21), 16, 32, (3, 2, 3), padding=[(2, 0), (1, 0), (0, 2)]), {}),
    "narrow_volume": (layer(2, (7, 9, 10), 32, 24, (3, 2, 3), rhs_dilation=(2, 1, 1)), {"maps": BOTH}),
    "narrow_tall": (layer(1, (23, 70), 16, 80, (5, 3), padding=[(-1, 3), (1, 1)]), {"dtype": "float16", "sms": 8}),
    "large_dilation": (layer(1, (40, 33), 8, 8, (3, 3), rhs_dilation=(18, 12)), {}),
    "long_1d": (layer(2, (500,), 32, 64, (7,), rhs_dilation=(5,)), {}),
    "long_filter": (layer(2, (150,), 96, 96, (40,), groups=2, padding=[(20, 19)]), {}),
    "long_rows": (layer(2, (4, 45), 32, 16, (2, 18), rhs_dilation=(1, 2), padding=[(1, 0), (3, 9)]), {"maps": BOTH}),
    "long_filter_tf32": (layer(1, (90,), 32, 32, (21,), padding=[(20, 0)]), {"dtype": "float32"}),
    "strided_padding": (
        layer(1, (700,), 32, 32, (8,), window_strides=(3,), rhs_dilation=(100,), padding=[(900, 800)]),
        {},
    ),
    "long_sum": (layer(1, (5, 5), 520, 16, (3, 3)), {"sms": 4}),
    "grouped": (layer(2, (9, 9), 96, 48, (3, 3), groups=3), {}),
    "depthwise": (layer(2, (11, 9), 6, 12, (3, 5), groups=6), {}),
    "odd_channels": (layer(2, (17, 9), 3, 37, (5, 3), window_strides=(2, 1)), {}),
    "stem": (layer(2, (30, 32), 3, 64, (7, 7), window_strides=(2, 2), padding=[(3, 3)] * 2), {}),
    "odd_rows": (layer(3, (23, 79), 3, 40, (5, 7), window_strides=(4, 2), padding=[(2, 1), (0, 3)]), {"maps": BOTH}),
    "odd_rows_tf32": (layer(2, (3, 5, 43), 1, 16, (2, 2, 4), padding=[(1, 0), (0, 0), (-2, 0)]), {"dtype": "float32"}),
    "head": (layer(2, (12, 17), 48, 3, (3, 3)), {"dtype": "float16"}),
    "volume_stem": (layer(1, (6, 7, 16), 1, 24, (3, 3, 3)), {}),
    "patches": (layer(3, (16, 24), 3, 168, (4, 4), window_strides=(4, 4)), {}),
    "thin_tf32": (layer(3, (20, 21), 4, 16, (4, 6), window_strides=(4, 2)), {"dtype": "float32"}),
    "narrow_groups": (layer(3, (9, 10), 64, 64, (3, 3), groups=16), {}),
    "strided_groups": (layer(2, (11, 12), 72, 72, (3, 3), groups=3, window_strides=(2, 2)), {"maps": BOTH}),
    "depthwise_strided": (layer(2, (23, 30), 24, 24, (5, 3), groups=24, window_strides=(2, 3)), {"dtype": "float16"}),
    "depthwise_large": (layer(2, (12, 20), 8, 8, (15, 13), groups=8), {}),
    "depthwise_wide": (
        layer(2, (37, 75), 16, 16, (3, 18), groups=16, padding=[(2, -1), (5, 9)]),
        {"dtype": "float16", "maps": BOTH},
    ),
    "depthwise_causal": (layer(2, (90,), 54, 54, (4,), groups=54, padding=[(9, 0)], rhs_dilation=(3,)), {"maps": BOTH}),
    "depthwise_7x7": (layer(11, (9, 14), 40, 40, (7, 7), groups=40), {}),
    "depthwise_dilated": (
        layer(3, (14, 70), 24, 24, (4, 5), groups=24, rhs_dilation=(3, 2), padding=[(7, 1), (0, 7)]),
        {"maps": BOTH},
    ),
    "depthwise_cropped": (layer(2, (14, 30), 8, 8, (4, 5), groups=8, padding=[(5, -2), (-3, 9)]), {}),
    "depthwise_long": (layer(3, (300,), 72, 72, (31,), groups=72), {"dtype": "float16"}),
    "depthwise_volume": (layer(2, (4, 5, 19), 16, 16, (3, 2, 3), groups=16, rhs_dilation=(2, 1, 1)), {}),
    "stencil": (layer(2, (19, 64), 1, 1, (5, 7)), {"dtype": "float32"}),
    "large_stencil": (layer(2, (21, 40), 1, 1, (9, 8)), {"dtype": "float32"}),
    "two_channels": (layer(2, (19, 37), 2, 2, (3, 3)), {"dtype": "float16", "maps": BOTH}),
    "strided_head": (layer(2, (7, 21, 18), 8, 1, (3, 5, 3), window_strides=(1, 2, 1)), {}),
    "depthwise_cube": (layer(1, (10, 5, 18), 8, 8, (7, 5, 7), groups=8, padding=[(3, 2), (2, 2), (1, 3)]), {}),
    "depthwise_strided_volume": (layer(1, (7, 8, 9), 8, 8, (5, 3, 5), groups=8, window_strides=(2, 3, 4)), {}),
    "instances": (layer(2, (9, 7), 64, 32, (3, 3)), {"maps": BOTH, "count": 3}),
    "wide_result": (layer(2, (14, 13), 32, 80, (2, 3), preferred_element_type="float32"), {}),
    "tf32": (layer(2, (14, 13), 36, 68, (3, 3)), {"dtype": "float32"}),
    "tf32_patches": (layer(2, (6, 12), 16, 40, (2, 3), window_strides=(2, 3)), {"dtype": "float32"}),
    "exact_f32": (layer(2, (14, 13), 132, 132, (2, 1), precision="highest"), {"dtype": "float32"}),
    "exact_instances": (layer(2, (9, 8), 64, 36, (3, 3), precision="highest"), {"dtype": "float32", "maps": BOTH}),
    "exact_stem": (layer(2, (21, 18), 3, 20, (5, 3), window_strides=(2, 2), precision="highest"), {"dtype": "float32"}),
    "exact_groups": (layer(2, (7, 9), 24, 12, (3, 2), groups=3, precision="highest"), {"dtype": "float32"}),
    "f64": (layer(2, (5, 6, 7), 6, 20, (2, 3, 2), window_strides=(1, 2, 2)), {"dtype": "float64"}),
    "f64_odd": (layer(3, (9, 8), 35, 67, (2, 2)), {"dtype": "float64", "maps": BOTH}),
}

# Each with a way in jaxconv/rewrites/ that suits it.
REWRITTEN = {
    "one_frame": ("trim", layer(3, (1, 9, 7), 16, 24, (3, 3, 2)), {}),
    "far_taps": ("trim", layer(2, (5, 6), 8, 16, (3, 5), rhs_dilation=(6, 3)), {"maps": BOTH}),
    "text": ("span", layer(3, (20, 12), 1, 16, (5, 12), padding="VALID"), {"dtype": "float32"}),
    "electrodes": ("span", layer(2, (6, 30), 4, 8, (6, 3), groups=2, padding=[(0, 0), (1, 1)]), {}),
    "small_image": ("span", layer(9, (3, 2), 8, 8, (5, 4)), {"maps": BOTH}),
    "stft": ("blocks", layer(2, (410,), 1, 18, (40,), window_strides=(16,), precision="highest"), {"dtype": "float32"}),
    "fir": ("blocks", layer(1, (333,), 1, 1, (37,)), {"dtype": "float16"}),
    "aligned_fir": ("blocks", layer(2, (3, 64), 2, 4, (2, 11)), {}),
    "grouped_fir": ("blocks", layer(2, (90,), 6, 12, (13,), groups=3, window_strides=(2,), padding=[(3, 7)]), {}),
    "strided_stem": (
        "strides",
        layer(2, (23, 19), 3, 16, (7, 11), window_strides=(4, 4), padding=[(3, 2), (1, 5)]),
        {},
    ),
    "strided_volume": (
        "strides",
        layer(2, (9, 8, 13), 8, 16, (3, 2, 4), groups=2, window_strides=(3, 2, 3), rhs_dilation=(1, 2, 1)),
        {"maps": BOTH},
    ),
    "odd_head": ("pad", layer(2, (9, 7), 32, 21, (3, 3)), {}),
    "odd_groups": ("pad", layer(2, (9, 7), 26, 38, (2, 3), groups=2, window_strides=(2, 1)), {"maps": BOTH}),
    "joined": ("join", layer(2, (8, 7), 48, 96, (3, 2), groups=4), {}),
    "volume_stem": ("unfold", layer(2, (6, 5, 9), 1, 16, (5, 3, 3), window_strides=(2, 1, 1)), {}),
    "large_head": ("unfold", layer(2, (9, 8), 32, 4, (7, 4), groups=2, rhs_dilation=(2, 1)), {"maps": BOTH}),
}


@cache
def showcase(family):
    """The first bfloat16 layer whose three passes the family serves."""
    plain = (case for case, settings in LAYERS.values() if not settings)
    return next(case for case in plain if all(family in families_serving(case, "bfloat16", kind) for kind in Pass))
