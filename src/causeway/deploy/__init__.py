"""What a model's repository needs for the Inference Endpoints runtime to run Causeway."""
