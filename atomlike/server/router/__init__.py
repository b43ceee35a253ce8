"""Spreads requests over replicas, or over prefill and decode servers."""
