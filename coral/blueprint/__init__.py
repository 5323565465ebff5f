"""Reading a blueprint into a typed definition, and what it asks of the operator. None of it is run."""
