"""Tables of 8-bit or 4-bit codes: the type, how it is made, and how it is stored."""
