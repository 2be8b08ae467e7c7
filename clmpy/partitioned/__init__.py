"""Fits to a Dask frame. The partitions stay on the workers, which return only sums.

`scan` reads the frame once, for its levels and their counts. `observations` and `data` then offer
it to the design and fitting layers as batches to map over, which `partitions` reads and codes.
"""
