"""The proxy that holds the HTTP and metrics ports, because one request can end Triton's own HTTP server."""
