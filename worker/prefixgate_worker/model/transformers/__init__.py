"""The decoder that runs the modelling code of transformers over our paged attention."""
