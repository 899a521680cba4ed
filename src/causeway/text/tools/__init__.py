"""Tool calls: offering tools to a model, and reading its calls in the syntax of its template."""
