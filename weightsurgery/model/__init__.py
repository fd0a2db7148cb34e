"""What each tensor of a model is, and how the tensors and side files of two models correspond."""
