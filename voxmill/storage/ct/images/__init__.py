"""Readers of NIfTI, DICOM, NRRD and MetaImage volumes, and the NIfTI writer."""
