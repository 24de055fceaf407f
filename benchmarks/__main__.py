"""Every benchmark that runs on a CPU. Run nothing else meanwhile."""

from benchmarks import (
    audio,
    boosting,
    commands,
    descriptors,
    force,
    gpu_counts,
    masks,
    organs,
    release_accuracy,
    scheduler,
    studies,
    supervoxels,
    sweeps,
)

if __name__ == "__main__":
    for benchmark in (
        commands,
        supervoxels,
        descriptors,
        organs,
        release_accuracy,
        boosting,
        masks,
        audio,
        force,
        sweeps,
        studies,
        scheduler,
        # Last, because it replaces CuPy in this process.
        gpu_counts,
    ):
        benchmark.main()
