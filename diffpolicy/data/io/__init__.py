"""File formats and downloads: zarr, HDF5, parquet, video and images."""
