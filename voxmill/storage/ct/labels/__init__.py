"""Readers and writers of masks, .seg.nrrd, DICOM-SEG and RTSTRUCT."""
