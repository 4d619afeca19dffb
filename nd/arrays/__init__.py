"""What NDArray is built from: its handle, and making, converting and indexing arrays."""
