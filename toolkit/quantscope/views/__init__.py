"""Plots, sentences and pages. Nothing here measures."""
