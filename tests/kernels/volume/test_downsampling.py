import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from skimage.util import view_as_blocks

from voxmill.kernels.volume.boxes import Box
from voxmill.kernels.volume.downsampling import average_blocks, sample_blocks


@given(
    st.tuples(st.integers(1, 12), st.integers(1, 40), st.integers(1, 60)),
    st.tuples(*[st.integers(1, 5)] * 3),
    st.sampled_from([np.int16, np.int32, np.float32]),
    st.sampled_from([1, 3000, 10**6]),
)
def test_blocks_match_scikit_image_with_any_slab_size(shape, block, dtype, max_voxels):
    volume = np.random.default_rng(0).normal(0, 900, shape).astype(dtype)
    box = Box(tuple(length // 4 for length in shape), shape)
    padding = [(0, -length % step) for length, step in zip(box.shape, block, strict=True)]
    blocks = view_as_blocks(np.pad(volume[box.slices], padding, "edge"), block)
    arguments = lambda slab: volume[slab.slices], box, block, max_voxels
    np.testing.assert_allclose(average_blocks(*arguments), blocks.mean(axis=(3, 4, 5)), atol=1e-3)
    assert np.array_equal(sample_blocks(*arguments), blocks[..., *(step // 2 for step in block)])
