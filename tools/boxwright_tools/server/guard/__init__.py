"""A library preloaded into an old Triton, which refuses the gRPC requests that would end it."""
