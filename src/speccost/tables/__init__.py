"""Validation and the tables: Polars in, Polars out, no I/O."""
