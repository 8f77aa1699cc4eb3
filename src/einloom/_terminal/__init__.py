"""What the command and the trainer show to a person."""
