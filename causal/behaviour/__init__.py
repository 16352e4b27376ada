"""Methods on what a model goes on to write."""
