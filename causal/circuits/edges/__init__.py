"""The edge graph of a model, and passes in which each receiver has an input of its own."""
