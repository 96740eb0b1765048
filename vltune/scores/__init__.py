"""Evaluation metrics, their confidence intervals, and paired comparisons."""
