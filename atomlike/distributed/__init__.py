"""A rank's place among the others, and the process groups that join them."""

CARRIES_IN_FLIGHT = 2  # a pipeline stage has a send buffer for each
