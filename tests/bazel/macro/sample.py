"""A source of the targets that the macro's tests look at; it is never run."""
