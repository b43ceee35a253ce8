"""Mono: resident decode (a megakernel), which runs a whole recorded decode step in one call or launch.

docs/mono.md explains the design.
"""
