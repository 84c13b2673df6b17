"""The `reference` back end: the operations in plain torch. The fast back ends are tested against it."""
