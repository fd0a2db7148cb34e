"""A sweep of `ws` over a toy of every architecture in transformers, judged against arithmetic on the live models."""
