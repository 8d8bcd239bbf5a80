"""What is known of a step, and the words and tables in which findings state it."""
