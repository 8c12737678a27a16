"""A function as a graph of ops: the graph, its capture, and passes over it."""
