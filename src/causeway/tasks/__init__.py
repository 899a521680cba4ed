"""What a model is asked besides generating: scores, labels and embeddings."""
