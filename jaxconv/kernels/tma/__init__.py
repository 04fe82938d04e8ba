"""The Hopper families, `im2col` and `halo`: two kernels on one TMA and wgmma pipeline, and the planning around them."""
