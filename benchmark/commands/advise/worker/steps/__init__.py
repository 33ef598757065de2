"""Changes of a whole step: of a training script, a function that trains, or a model's inference."""
