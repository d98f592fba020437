"""File formats and downloads: zarr, HDF5, parquet, video, images and the Hugging Face Hub."""
