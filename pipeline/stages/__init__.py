"""What each command does: the order of the stages and the files that they leave."""
