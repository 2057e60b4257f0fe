"""convert: deciding what each embedding module of a model becomes, and then changing it."""
