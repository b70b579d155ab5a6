"""Column type inference, and encoding of columns as features."""
