"""Graph-to-graph functions that run between differentiation and a back end."""
