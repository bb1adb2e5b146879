"""The parts that a transformer is assembled from.

An option that is added to an existing part defaults to None, which keeps it out of saved configs.
"""
