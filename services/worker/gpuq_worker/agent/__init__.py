"""The worker's side of its stream: it compares the attempts that it holds with those it should."""
