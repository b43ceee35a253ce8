"""A rank's place among the others, and the process groups that join them."""

SEND_BUFFERS = 2  # how many steps' intermediate tensors a pipeline stage can be sending at once
