"""Fits to a Dask frame. The partitions stay where they are, and only sums travel.

The client holds two small stand-ins for the rows. A skeleton, with one example of each level,
settles the design. A sketch, with the same weighted moments and level counts as the data, settles
coordinates and starting values.
"""
