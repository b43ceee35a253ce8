"""Which RDMA NICs Mooncake can use, why it cannot use the others, and which one each rank takes."""
