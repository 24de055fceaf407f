"""What one prediction asks of a GPU, counted on the tests' stand-in for CuPy, which needs none.

python -m benchmarks.gpu_counts [MODEL], with MODEL as in `benchmarks.gpu`.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.heads import load_cascade, make_large_head
from benchmarks.timing import report_result
from tests.gpu.host_cuda import HostCuda, list_gpu_kernels
from tests.gpu.strict_cupy import create_module
from voxmill.kernels.arrays import to_device, to_host
from voxmill.kernels.backends import cupy_backend
from voxmill.kernels.cascade.engine import segment_volume


def main(model_path: Path | None = None) -> None:
    (volume, spacing), model = make_large_head(), load_cascade(model_path)
    expected = segment_volume(volume, spacing, model).labels
    with TemporaryDirectory() as directory:
        host_cuda = HostCuda(list_gpu_kernels(), Path(directory))
    sys.modules["cupy"], memory = create_module()
    cupy_backend._load_cached = host_cuda.load
    gpu_model = model.to_device("gpu")
    for title in ("The first scan of a batch", "A later scan"):
        memory.reset_counts()
        host_cuda.launched.clear()
        result = segment_volume(to_device(volume, "gpu"), spacing, gpu_model)
        labels, launches = to_host(result.labels), len(host_cuda.launched)
        report_result(
            f"{title}: organs found", len(result.extents), f"of {len(model.statistics.organs)}"
        )
        report_result("  kernel launches", launches, "")
        report_result(
            "  with array operations and transfers", launches + memory.operations, "", maximum=500
        )
        report_result("  synchronisations", memory.synchronisations, "", maximum=30)
        large = [size for size in memory.transfers if size >= volume.size // 16]
        report_result("  transfers of at least 1/16 byte a voxel", len(large), "", maximum=2)
        report_result("  all other transfers", (sum(memory.transfers) - sum(large)) / 1e6, "MB")
        report_result(
            "  voxels whose label is not the CPU's", np.count_nonzero(labels != expected), ""
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
