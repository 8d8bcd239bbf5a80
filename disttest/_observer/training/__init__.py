"""What a rank observes of its training: one set of hooks, and the listeners to them."""
