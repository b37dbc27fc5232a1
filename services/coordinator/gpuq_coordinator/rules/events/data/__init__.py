"""The events that move jobs' files into the store, out of it, and away."""
