"""Stands in for the part of cupyx that speccost uses."""

from cupy._memory import host_array


def zeros_pinned(shape, dtype=float):
    return host_array(shape, dtype, is_pinned=True)
