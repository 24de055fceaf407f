"""What a SimpleITK user would write for supervoxels: `simpleitk_peer.py DICOM_FOLDER OUT`."""

import sys

import SimpleITK as sitk


def compute_supervoxels(image: sitk.Image, size_mm: float = 7.5) -> sitk.Image:
    clamped = sitk.Clamp(image, sitk.sitkFloat32, -1000, 1000)
    smoothed = sitk.SmoothingRecursiveGaussian(clamped, 1.0)
    grid = [max(1, round(size_mm / step)) for step in image.GetSpacing()]
    return sitk.SLIC(smoothed, grid, spatialProximityWeight=100, maximumNumberOfIterations=5)


if __name__ == "__main__":
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(sys.argv[1])
    sitk.WriteImage(compute_supervoxels(sitk.ReadImage(files)), sys.argv[2])
