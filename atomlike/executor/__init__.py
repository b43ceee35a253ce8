"""Starts a replica's model runners, in the engine's process or in one process for each rank."""
