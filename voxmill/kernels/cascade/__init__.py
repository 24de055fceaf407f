"""The cascade that labels organs: a supervoxel stage, two voxel stages, and a clean-up.

`engine.segment_volume` runs it on the volume's device. Each kernel processes all organs at
once, and only statistics of each organ or slice return to the host. Sums over voxels are in fixed
point, so results do not depend on the device or on the order of its threads.

Positions are in mm from the working volume's first voxel, with axes (z, y, x). Organs are classes
from 1, and class 0 is the background.
"""
