"""Direct evals, which send a trace's own request to the model again and run no agent."""
