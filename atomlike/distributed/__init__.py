"""A rank's place among the others, and the process groups that join them."""

SEND_BUFFERS = 2  # a pipeline stage has a send buffer for each
