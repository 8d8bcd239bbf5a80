"""What a rank of a dry run does in place of talking to its peers."""
