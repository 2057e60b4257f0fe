"""One file per operator: its function, schema, shape rule, derivatives and vmap rule."""
