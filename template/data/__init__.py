"""Finding, preparing and batching data."""
