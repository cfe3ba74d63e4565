"""Lightning adapters for the constraints and the complexity measures."""
