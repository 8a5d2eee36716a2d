"""Whole jobs, which join the layers below."""
