"""What follows from the way in which an attempt has ended."""
